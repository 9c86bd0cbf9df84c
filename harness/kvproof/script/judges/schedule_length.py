"""A decay that ends with the run on one device must end with the run on N."""

import math
from dataclasses import dataclass

from kvproof.script.judges import decay, run_length, short_runs
from kvproof.script.judges.run_length import Length
from kvproof.script.trial import Trial

_SLACK = 0.15  # padding and whole batches change an epoch's length
_MOST_STEPS_WITHOUT_EPOCHS = 256  # such a run cannot be shortened, so only a short one is run to its end


@dataclass(frozen=True)
class Span:
    """Where an optimizer's decay ends, and what is known of where the run does."""

    baseline_end: float
    end: float
    baseline_length: Length | None = None
    length: Length | None = None
    unknown: bool = False  # the lengths matter, and could not be learnt

    @property
    def ends_alike(self) -> bool:
        return math.isclose(self.end, self.baseline_end, rel_tol=0.02, abs_tol=1)

    @property
    def spans_baseline(self) -> bool:
        return self.baseline_length is not None and self.baseline_length.is_exactly(self.baseline_end)

    @property
    def spans_ranks(self) -> bool:
        return self.length is not None and self.length.is_about(self.end)

    @property
    def counts_steps(self) -> bool:
        """Whether the run takes as many steps on N devices as on one."""
        return self.length is not None and self.length == self.baseline_length

    def ends_after_as_many_samples(self, ratio: float) -> bool:
        return math.isclose(self.end * ratio, self.baseline_end, rel_tol=_SLACK)


def ends(trial: Trial, optimizer: int) -> Span | None:
    baseline, ranks = decay.end_in(trial.baseline, optimizer), decay.end_in(trial.ranks[0], optimizer, trial.in_step)
    return Span(baseline, ranks) if baseline and ranks else None


def measure(trial: Trial, optimizer: int, *, same_ticks: bool) -> Span | None:
    """Raises `NeedsShortRun`, but only where the run's length can change the verdict."""
    if (span := ends(trial, optimizer)) is None:
        return None
    baseline_epoch, epoch = (short_runs.steps_per_epoch(trace, optimizer) for trace in (trial.baseline, trial.ranks[0]))
    epochs = 0  # that the decay takes on one device
    if baseline_epoch and epoch:
        if same_ticks and span.ends_after_as_many_samples(baseline_epoch / epoch):
            return span
        if span.ends_alike:
            epochs = round(span.baseline_end / baseline_epoch)
            if not run_length.in_epochs(epochs, baseline_epoch).is_exactly(span.baseline_end):
                return span
    elif span.ends_alike and span.end > max(_MOST_STEPS_WITHOUT_EPOCHS, trial.steps):
        return Span(span.baseline_end, span.end, unknown=True)
    ranks = run_length.outing(trial, optimizer, trial.devices, most_epochs=epochs and epochs + 1)
    if epochs and ranks.epochs > epochs:  # so the run is not that many epochs long
        return span
    if ranks.finished and ranks.stretched.is_exactly(span.end):
        return Span(span.baseline_end, span.end, length=ranks.stretched)
    found = run_length.lengths(run_length.outing(trial, optimizer, 1), ranks) if ranks.finished else None
    if not found and trial.declared_epochs and baseline_epoch and epoch:
        given = trial.declared_epochs
        found = run_length.in_epochs(given, baseline_epoch), run_length.in_epochs(given, epoch)
    return Span(span.baseline_end, span.end, *found) if found else Span(span.baseline_end, span.end, unknown=True)
