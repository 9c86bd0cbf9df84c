"""Learns how many steps the whole run takes, on one device and on N, from short runs."""

from dataclasses import dataclass

from kvproof.script.judges import short_runs
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

# The two runs get epochs of different lengths, so that a run cannot keep both its steps and its epochs.
BASELINE_EPOCH_STEPS, RANK_EPOCH_STEPS = 2, 3


@dataclass(frozen=True)
class Length:
    """The steps of a whole run, which lie between `least` and `most`."""

    least: float
    most: float
    epochs: int = 0

    def is_exactly(self, steps: float) -> bool:
        """Allow for a last short batch in each epoch, which a script may count or not."""
        slack = min(self.epochs + RANK_EPOCH_STEPS, self.most / 4)
        return self.least - slack <= steps <= self.most + slack

    def is_about(self, steps: float) -> bool:
        slack = max(self.epochs + 1, self.most / 4)
        return self.least - slack <= steps <= self.most + slack

    def __str__(self) -> str:
        return f"{self.most:.0f}" if self.least == self.most else f"{self.least:.0f} to {self.most:.0f}"


def in_epochs(epochs: int, epoch_steps: float) -> Length:
    return Length(epochs * epoch_steps, epochs * epoch_steps, epochs)


@dataclass(frozen=True)
class Outing:
    """How far a short run went."""

    finished: bool
    steps: int
    epochs: int
    epoch_steps: float  # of an epoch that is not ended early; 0 if no loader shows it

    @property
    def taken(self) -> Length:
        return Length(self.steps, self.steps)

    @property
    def stretched(self) -> Length:
        """Its length with whole epochs."""
        whole = in_epochs(self.epochs, self.epoch_steps)
        return whole if whole.most > self.steps else self.taken


def run_short(trial: Trial, optimizer: int, devices: int, most_epochs: int = 0) -> list[Trace]:
    """Raises `NeedsShortRun`."""
    trace, epoch_steps = (trial.baseline, BASELINE_EPOCH_STEPS) if devices == 1 else (trial.ranks[0], RANK_EPOCH_STEPS)
    optimizers = len({step.optimizer for step in trace.steps})
    steps = min((most_epochs + 1) * epoch_steps * optimizers, short_runs.MOST_STEPS)
    batches = epoch_steps * short_runs.batches_per_step(trace, optimizer)
    return short_runs.short_run(trial, [batches] * devices, steps if most_epochs else short_runs.MOST_STEPS)


def outing(trial: Trial, optimizer: int, devices: int, most_epochs: int = 0) -> Outing:
    """Raises `NeedsShortRun`, unless the script has already been seen to its end."""
    ranks = [trial.baseline] if devices == 1 else trial.ranks
    epoch_steps = short_runs.steps_per_epoch(ranks[0], optimizer)
    if not short_runs.finished(ranks) or ranks[0].happened("epoch-cut"):
        ranks = run_short(trial, optimizer, devices, most_epochs)
    else:
        epoch_steps = 0
    steps = sum(step.optimizer == optimizer for step in ranks[0].steps)
    return Outing(short_runs.finished(ranks), steps, len(short_runs.training_passes(ranks[0])), epoch_steps)


def lengths(baseline: Outing, ranks: Outing) -> tuple[Length, Length] | None:
    """Return the run's length on one device and on N, if two short runs agree on what ends it."""
    if not (baseline.finished and ranks.finished):
        return None
    if baseline.steps == ranks.steps and not baseline.epochs == ranks.epochs > 1:
        return baseline.taken, ranks.taken
    if baseline.epochs == ranks.epochs:
        return baseline.stretched, ranks.stretched
    if baseline.epochs > ranks.epochs:  # it makes up for short epochs with more of them
        return baseline.taken, ranks.taken
    # It works its epochs out from a number of steps, and may stop within the last.
    least = max(each.stretched.most - each.epoch_steps for each in (baseline, ranks))
    most = min(each.stretched.most for each in (baseline, ranks))
    return (Length(least, most), Length(least, most)) if least <= most else None
