"""Runs whose epochs are ended early, which show how a script goes on far beyond the steps that are checked."""

from collections.abc import Sequence
from statistics import mode

from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.script.judges.finding import NeedsMore
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

MOST_STEPS = 4000


class NeedsShortRun(NeedsMore):
    def __init__(self, epoch_batches: list[int], steps: int) -> None:
        super().__init__(epoch_batches, steps)
        self.epoch_batches, self.steps = epoch_batches, steps


def short_run(trial: Trial, epoch_batches: Sequence[int], steps: int = MOST_STEPS) -> list[Trace]:
    """Return the ranks of a run in which each ends its epochs after so many batches, or with 0 runs them out."""
    for run in trial.short_runs:
        if (run.epoch_batches, run.steps) == (list(epoch_batches), steps):
            return run.ranks
    raise NeedsShortRun(list(epoch_batches), steps)


def finished(ranks: Sequence[Trace]) -> bool:
    return all(rank.ending.how == "returned" for rank in ranks)


def training_passes(trace: Trace) -> list[LoaderUse]:
    """List the passes over a loader that trained, at the site of the first."""
    passes = [use for use in trace.of(LoaderUse) if use.training]
    return [use for use in passes if use.site == passes[0].site]


def batches_per_step(trace: Trace, optimizer: int = 0) -> int:
    """Return how many batches that loader serves for most steps of an optimizer, or 0 if there is no such number."""
    passes = {(use.site, use.loader, use.epoch) for use in training_passes(trace)}
    counts = [0]
    for step in trace.steps:
        counts[-1] += sum((batch.site, batch.loader, batch.epoch) in passes for batch in step.of(LoaderBatch))
        if step.optimizer == optimizer:
            counts.append(0)
    steady = counts[1:-1]  # a library may fetch ahead for the first step
    return mode(steady) if steady and 2 * steady.count(mode(steady)) > len(steady) else 0


def steps_per_epoch(trace: Trace, optimizer: int) -> float:
    """Return 0 if no loader shows it."""
    batches = batches_per_step(trace, optimizer)
    return trace.epochs[0].batches / batches if batches and trace.epochs and trace.epochs[0].complete else 0
