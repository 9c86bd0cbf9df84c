"""Ranks that hold unequal numbers of batches must still reach the end of the script."""

from collections.abc import Iterator
from dataclasses import replace

from kvproof.script.judges import short_runs
from kvproof.script.judges.finding import Finding, Note, Outcome, place
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_SHORT_EPOCH_STEPS = 2
_MOST_SURPLUS_STEPS = 8


def batch_counts(trial: Trial) -> list[int]:
    """Return each rank's batches in its first epoch, if they differ."""
    firsts = [rank.epochs[0] for rank in trial.ranks if rank.epochs and rank.epochs[0].complete]
    counts = [epoch.batches for epoch in firsts]
    return counts if len(firsts) == trial.devices and len(set(counts)) > 1 else []


def _hang(ranks: list[Trace]) -> bool:
    """gloo aborts a rank whose collective does not match its peer's, where NCCL would hang."""
    hows = {rank.ending.how for rank in ranks}
    if "stopped" in hows:
        return False
    crashes = [rank.ending for rank in ranks if rank.ending.how == "crashed"]
    return all(ending.communicating or not ending.stack for ending in crashes) if crashes else "hung" in hows


def _first_epoch_steps(rank: Trace) -> int | None:
    """Return None if no second epoch was reached."""
    second = short_runs.training_passes(rank)[1:2]
    return next((index for index, step in enumerate(rank.steps) if second and second[0] in step.events), None)


def judge(trial: Trial) -> Iterator[Outcome]:
    """Raises `NeedsShortRun`. A loop may stop at a count of its own, which only whole epochs show."""
    counts, first = batch_counts(trial), trial.ranks[0]
    ran_out = short_runs.finished(trial.ranks) and not first.happened("epoch-cut")
    if not counts or ran_out or first.happened("join"):
        return
    batches = f"{', '.join(map(str, counts))} batches"
    found = Finding(
        "fail",
        "uneven-epochs",
        "the ranks hold unequal numbers of batches, so some are left waiting for ever",
        place("epoch 1", first.epochs[0].site),
        batches,
        "as many on each rank",
        "pad or trim the shards, or use DDP's join()",
    )
    whole = short_runs.short_run(trial, [0] * trial.devices)
    if _hang(whole):
        yield found
        return
    steps = {_first_epoch_steps(rank) for rank in whole}
    if short_runs.finished(whole) or (len(steps) == 1 and None not in steps):
        return
    per_step = max(1, short_runs.batches_per_step(first))
    surplus = [min(count - min(counts), _MOST_SURPLUS_STEPS * per_step) for count in counts]
    # The shortest epoch keeps its last steps' batches, since whether they fill a step decides who waits.
    shortest = min(min(counts), _SHORT_EPOCH_STEPS * per_step + min(counts) % per_step)
    short = short_runs.short_run(trial, [shortest + more for more in surplus])
    if _hang(short) and None not in steps:
        yield found
    elif _hang(short):
        message = "the ranks hold unequal numbers of batches, and hang unless their loop stops before the last"
        yield replace(found, verdict="warn", message=message, pattern=f"{found.pattern}. Raise --deadline to be sure")
    elif not short_runs.finished(short):
        yield Note(f"The ranks hold {batches}. They did not hang at an epoch's end, and the last was not reached.")
