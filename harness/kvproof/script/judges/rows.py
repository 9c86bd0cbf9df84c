"""The ranks feed the model different rows. This is all that can be judged where no loader shows whole epochs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from kvproof.model.passing import Pass
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, unjudged
from kvproof.script.trial import Trial

_FEWEST_STEPS = 5  # for an overlap that never changes to be more than chance


def twins(sequences: Sequence[Sequence[object]]) -> tuple[int, int] | None:
    """Return two ranks that have one sequence, unless it is all of one sample."""
    pairs = combinations(range(len(sequences)), 2)
    return next(((a, b) for a, b in pairs if sequences[a] == sequences[b] and len(set(sequences[a])) > 1), None)


def judge(trial: Trial) -> Iterator[Outcome]:
    judged = [trial.at(index) for index in range(trial.in_step)]
    steps = [[step.rows for step in own] for own in judged]
    steps = [rows for rows in steps if all(len(set(own)) > 1 for own in rows)] or [
        [[row for step in rank.steps[: trial.in_step] for row in step.rows] for rank in trial.ranks]
    ]
    if not all(len(set(own)) > 1 for own in steps[0]):
        yield skipped("no DataLoader feeds the training, and the model's inputs do not tell samples apart")
        return
    where = place("step 1", trial.ranks[0].steps[0].sites.get("backward", ""))
    overlaps = {sum(len(set(own)) for own in rows) - len({row for own in rows for row in own}) for rows in steps}
    distinct = all(len(set(own)) == len(own) for rows in steps for own in rows)
    pairs = [twins([sorted(own) for own in rows]) for rows in steps]
    if all(pairs) and (pair := pairs[0]):
        message = f"ranks {pair[0]} and {pair[1]} feed the model the same samples at every step"
        yield Finding("fail", "samples-repeated", message, where, pattern="give each rank its own slice or seed")
    elif len(steps) >= _FEWEST_STEPS and len(overlaps) == 1 and distinct and (count := overlaps.pop()):
        message = f"at every step, {count} samples go to more than one rank"
        yield Finding("fail", "samples-repeated", message, where, pattern="the ranks' slices overlap")
    if large := next((step for own in judged for step in own if len(step.rows) < step.samples), None):
        yield unjudged("samples", f"only {len(large.rows)} of the {large.samples} rows of a step could be compared")
    count = sum(len(own) for rows in steps for own in rows)
    yield Pass({"rows": count}, summary=f"the ranks fed the model different samples within each of {len(judged)} steps")
    yield Note(
        "No loader showed a whole epoch, so dropped samples would not be seen, "
        "nor repeats that come at different steps or that each rank augments."
    )
