"""The ranks feed the model different rows. This is all that can be judged where no loader shows whole epochs."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, groupby, permutations

from kvproof.guest.protocol.events import Forward
from kvproof.model.passing import Pass
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, unjudged
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

GROUPS = "each sample comes several times in a row, so the ranks share samples by design"
_FEWEST_STEPS = 5  # for an overlap that never changes to be more than chance
_FEWEST_STEPS_IF_ROWS_RECUR = 16
_FEWEST_KINDS, _FEWEST_IN_ORDER = 8, 24  # of rows, for two ranks to have the same ones by more than chance
_FEWEST_BATCHES = 4  # in a row, for a repeat at other steps to be more than chance
_FEWEST_GROUPS = 4
_CHANCE = 1e-4
_MOST_BATCHES = 256  # of each rank, that are searched for in the others' rows

Batch = tuple[int, ...]


def twins(sequences: Sequence[Sequence[object]]) -> tuple[int, int] | None:
    """Return two ranks that have one sequence, unless it is all of one sample."""
    pairs = combinations(range(len(sequences)), 2)
    return next(((a, b) for a, b in pairs if sequences[a] == sequences[b] and len(set(sequences[a])) > 1), None)


def in_groups(samples: Sequence[int]) -> bool:
    """Say whether samples come in runs of one length, as the prompts do that each get several completions."""
    lengths = [len(list(run)) for _, run in groupby(samples)][:-1]  # the last may be cut short
    return len(lengths) >= _FEWEST_GROUPS and min(lengths) > 1 and not any(each % min(lengths) for each in lengths)


def _trained(rank: Trace, steps: int) -> list[Batch]:
    """List a rank's micro-batches. One that it uses several times in a row counts once."""
    batches: list[Batch] = []
    for step in rank.steps[:steps]:
        size = max(1, len(step.rows) // max(1, step.micro))
        batches += (tuple(step.rows[start : start + size]) for start in range(0, len(step.rows), size))
    return [batch for batch, _ in groupby(batches)][:_MOST_BATCHES]


def _evaluated(rank: Trace) -> list[Batch]:
    return [tuple(call.rows) for call in rank.of(Forward) if not call.training]


def _packed(batches: Sequence[Batch]) -> bytes:
    return array("q", chain.from_iterable(batches)).tobytes()


def _stretches(batches: list[Batch]) -> Iterator[tuple[int, bytes]]:
    """Yield each run of a few different batches, with its offset in all of them."""
    offset = 0
    for start in range(len(batches) - _FEWEST_BATCHES + 1):
        if len(set(some := batches[start : start + _FEWEST_BATCHES])) == _FEWEST_BATCHES:
            yield offset, _packed(some)
        offset += len(_packed(some[:1]))


def _stays_fresh(ranks: list[list[Batch]], leader: int) -> bool:
    """When a small dataset is used up, every rank comes to batches that some rank has had before."""
    earlier: set[Batch] = set()
    for position, batch in enumerate(ranks[leader]):
        if batch in earlier:
            return False
        earlier.update(own[position] for own in ranks if position < len(own))
    return True


def _follows(follower: list[Batch], leader: list[Batch]) -> bool:
    """Say whether one rank trains on what the other has trained on earlier, in the same order."""
    rows = _packed(leader)
    return any(0 <= rows.find(stretch) < offset for offset, stretch in _stretches(follower))


def _follows_evaluation(follower: list[Batch], leader: list[Batch], evaluated: list[Batch]) -> bool:
    """Say whether one rank starts to train on the draws with which the other starts to evaluate.

    A loop may draw a batch ahead. An evaluation that goes through the training data holds the leader's rows too.
    """
    rows, ahead = _packed(evaluated), len(_packed(follower[:2]))
    if any(stretch in rows for _, stretch in _stretches(leader)):
        return False
    found = ((offset, rows.find(stretch)) for offset, stretch in _stretches(follower))
    return any(at >= 0 and abs(at - offset) <= ahead for offset, at in found)


def lagged(trial: Trial) -> Iterator[Finding]:
    """Find ranks that make the same draws, of which one is ahead because it has drawn something else first."""
    ranks = [_trained(rank, trial.in_step) for rank in trial.ranks]
    for leader, follower in permutations(range(trial.devices), 2):
        if _follows(ranks[follower], ranks[leader]) and _stays_fresh(ranks, leader):
            what = f"rank {leader} has trained on at earlier steps"
        elif _follows_evaluation(ranks[follower], ranks[leader], _evaluated(trial.ranks[leader])):
            what = f"rank {leader} has drawn to evaluate, and so will come to those that it trains on"
        else:
            continue
        message = f"rank {follower} trains on the same samples, in the same order, that {what}"
        where = trial.ranks[follower].steps[0].sites.get("backward", "")
        yield Finding("fail", "samples-repeated", message, where, pattern="give each rank a seed of its own")
        return


def overlapping(trial: Trial) -> Iterator[Finding]:
    """Find rows that reach two ranks before any rank has come to one of its own again.

    Draws with replacement, and the shards of a next epoch, soon give a rank one of its own rows again.
    """
    had: list[set[int]] = [set() for _ in trial.ranks]
    shared = new_since = 0
    epoch_ended = False
    for batches in zip(*(_trained(rank, trial.in_step) for rank in trial.ranks), strict=False):
        if epoch_ended := any(len(set(rows) - own) < len(rows) for rows, own in zip(batches, had, strict=True)):
            break
        before, served = set.union(*had), set(chain(*batches))
        new_since += len(served - before) if shared else 0  # shards that change hands bring no new rows
        shared += sum(map(len, batches)) - len(served - before)
        for own, rows in zip(had, batches, strict=True):
            own.update(rows)
    if (1 - 1 / trial.devices) ** shared < _CHANCE and new_since >= shared:
        # A rank that goes through all the data in an order of its own may be meant to, in a run counted in steps.
        in_shards = epoch_ended and all(len(own) < 0.9 * len(set.union(*had)) for own in had)
        yield Finding(
            "fail" if in_shards else "warn",
            "samples-repeated",
            f"{shared} samples reach more than one rank within one pass over the data",
            trial.ranks[0].steps[0].sites.get("backward", ""),
            pattern="the shards overlap: all ranks must shuffle with one seed, then take different parts",
        )


def _is_constant(trace: Trace) -> bool:
    return len({tuple(step.rows) for step in trace.steps if step.rows}) <= 1


def _beyond_chance(one: list[int], other: list[int]) -> bool:
    """Rows of a few kinds can come out alike on two ranks that draw them independently."""
    return len(set(one)) >= min(len(one), _FEWEST_KINDS) or (one == other and len(one) >= _FEWEST_IN_ORDER)


def judge(trial: Trial) -> Iterator[Outcome]:
    judged = [trial.at(index) for index in range(trial.in_step)]
    whole = [[row for step in rank.steps[: trial.in_step] for row in step.rows] for rank in trial.ranks]
    steps = [[step.rows for step in own] for own in judged]
    steps = [rows for rows in steps if all(len(set(own)) > 1 for own in rows)] or [whole]
    if not all(len(set(own)) > 1 for own in steps[0]):
        yield skipped("no DataLoader feeds the training, and the model's inputs do not tell samples apart")
        return
    if all(map(in_groups, whole)) and set.intersection(*map(set, whole)):
        yield skipped(GROUPS)
        return
    where = place("step 1", trial.ranks[0].steps[0].sites.get("backward", ""))
    overlaps = {sum(len(set(own)) for own in rows) - len({row for own in rows for row in own}) for rows in steps}
    distinct = all(len(set(own)) == len(own) for rows in steps for own in rows)
    pairs = [twins([sorted(own) for own in rows]) for rows in steps]
    constant = len(judged) > 1 and all(_is_constant(trace) for trace in (*trial.ranks, trial.baseline))
    if all(pairs) and constant:
        yield skipped("the model gets the same input at every step, so its rows are no samples")
        return
    recur = any(len(set(own)) < len(own) for own in whole)
    fewest_steps = _FEWEST_STEPS_IF_ROWS_RECUR if recur else _FEWEST_STEPS
    if all(pairs) and (pair := pairs[0]) and _beyond_chance(whole[pair[0]], whole[pair[1]]):
        message = f"ranks {pair[0]} and {pair[1]} feed the model the same samples at every step"
        yield Finding("fail", "samples-repeated", message, where, pattern="give each rank its own slice or seed")
    elif len(steps) >= fewest_steps and len(overlaps) == 1 and distinct and (count := overlaps.pop()):
        message = f"at every step, {count} samples go to more than one rank"
        yield Finding("fail", "samples-repeated", message, where, pattern="the ranks' slices overlap")
    yield from lagged(trial)
    yield from overlapping(trial)
    if large := next((step for own in judged for step in own if 0 < len(step.rows) < step.samples), None):
        yield unjudged("samples", f"only {len(large.rows)} of the {large.samples} rows of a step could be compared")
    count = sum(len(own) for rows in steps for own in rows)
    yield Pass({"rows": count}, summary=f"the ranks fed the model different samples in {len(judged)} steps")
    yield Note(
        "No loader showed a whole epoch, so dropped samples would not be seen, "
        "nor repeats that come after --steps or that each rank augments."
    )
