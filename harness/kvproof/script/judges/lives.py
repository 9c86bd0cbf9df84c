"""Long runs, with no replay, in which the script gets to its saves, its evaluations and its end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Literal

from kvproof.guest.protocol.events import Save, Update
from kvproof.guest.protocol.life import FileUse, Life
from kvproof.script.judges import completion, replicas, short_runs
from kvproof.script.judges.finding import Finding, NeedsMore, Outcome, skipped
from kvproof.script.recording import Trace
from kvproof.script.step import M, Step
from kvproof.script.trial import Trial

MOST_STEPS = 5000
EARLY_STEPS = 400  # a run that repeats the way to a save or an evaluation goes no further, if it has the choice
_SHORT_EPOCH_STEPS = 4


@dataclass(frozen=True)
class LifeRun:
    name: str  # under which the trial keeps it
    purpose: str
    devices: int
    life: Life = field(default_factory=Life)
    steps: int = MOST_STEPS
    epoch_batches: int = 0  # after which each training epoch is ended; 0 for none
    share: float = 1.0  # of the time that --reach allows
    until: Callable[[Sequence[Trace]], bool] = lambda _: False  # it may end as soon as its ranks' logs show this
    # "leave": what it writes is kept for the next run. "take": it starts on that, with --resume-with, and leaves it.
    rewrites: Sequence[str] = ()  # the paths that it will write, whose numbered series is hidden from it
    files: Literal["", "leave", "take"] = ""


class NeedsLife(NeedsMore):
    def __init__(self, runs: Sequence[LifeRun]) -> None:
        super().__init__(runs)
        self.runs = runs


def side_by_side(trial: Trial, *runs: LifeRun) -> list[list[Trace]]:
    """Return each run's ranks. Raises `NeedsLife` for those that have not been made."""
    if missing := [run for run in runs if run.name not in trial.lives]:
        raise NeedsLife(missing)
    return [trial.lives[run.name] for run in runs]


def ranks_of(trial: Trial, run: LifeRun) -> list[Trace]:
    return side_by_side(trial, run)[0]


def obstacle(trial: Trial) -> str:
    if trial.no_lives:
        return trial.no_lives
    found = completion.obstacle(trial)  # an open one came after an early end of the first epoch
    if (found and not found.unjudged) or not trial.in_step:
        return "the ranks do not get through their first steps"
    return "the ranks' weights differ" if replicas.first_split(trial, "weights") else ""


def of_a_sound_start(judge: Callable[[Trial], Iterator[Outcome]]) -> Callable[[Trial], Iterator[Outcome]]:
    """Make a judge skip a trial that cannot have long runs, or whose first steps show that they would mean nothing."""

    @wraps(judge)
    def guarded(trial: Trial) -> Iterator[Outcome]:
        return iter([skipped(reason)]) if (reason := obstacle(trial)) else judge(trial)

    return guarded


def moments(trace: Trace, kind: type[M]) -> Iterator[tuple[int, M]]:
    """Yield the events of a kind, each with the number of steps that had been taken before it."""
    steps = 0
    for event in trace.log:
        if isinstance(event, kind):
            yield steps, event
        steps += isinstance(event, Update)


def steps_taken(ranks: Sequence[Trace]) -> int:
    return min(len(rank.steps) for rank in ranks)


def losses(step: Step) -> list[float]:
    return [batch.loss for batch in step.micro_batches if batch.loss is not None]


def saves(ranks: Sequence[Trace]) -> dict[int, list[Save]]:
    """Return what the ranks saved to files once they had trained, by the number of steps before it."""
    found: dict[int, list[Save]] = {}
    for rank in ranks:
        writes = {steps for steps, use in moments(rank, FileUse) if use.how == "write"}
        for steps, save in moments(rank, Save):
            if steps and steps in writes:
                found.setdefault(steps, []).append(save)
    return found if any(save.elements for each in found.values() for save in each) else {}


def not_reached(ranks: Sequence[Trace], what: str, option: str) -> Finding:
    """`what` is a verb, such as "save", and `option` is what the script would have to be asked for."""
    steps, ending = len(ranks[0].steps), ranks[0].ending
    for event in (event for rank in ranks for event in rank.happened("held-back")):
        reason = f"it was stopped at {event.site}, where it would {event.detail}. Turn that off for the check"
        return skipped(f"the script did not come to {what}: {reason}")
    if short_runs.finished(ranks):
        return skipped(f"the script ran to its end, in {steps} steps, and did not {what}")
    if all(rank.ending.how in ("stopped", "returned") for rank in ranks):
        return skipped(f"the script did not {what} in {steps} steps. Raise --reach, or pass it {option}")
    return skipped(f"the script broke off after {steps} steps, before it came to {what} ({ending.error or ending.how})")


def natural(trial: Trial) -> LifeRun:
    """The ranks, left alone until they end or their time is up."""
    return LifeRun("whole", "on to a save, an evaluation and the end", trial.devices, Life(weights="keep"))


def shortened(trial: Trial) -> LifeRun | None:
    """Return the same with short epochs, if that did not end in time."""
    ranks = ranks_of(trial, natural(trial))
    per_step = short_runs.batches_per_step(ranks[0]) or short_runs.batches_per_step(trial.ranks[0])
    if not per_step or ranks[0].ending.how != "stopped":
        return None
    lengths = [epoch.batches for trace in (*trial.ranks, trial.baseline) for epoch in trace.epochs[:1]]
    purpose, batches = "with short epochs", _SHORT_EPOCH_STEPS * per_step
    if lengths and 0 < min(lengths) <= batches:
        return None
    life = Life(lengths, weights="keep")
    return LifeRun("short epochs", purpose, trial.devices, life, epoch_batches=batches, share=0.5)


def reaching(trial: Trial, shows: Callable[[Sequence[Trace]], object]) -> tuple[LifeRun, list[Trace]]:
    """Return the natural run with its ranks, or one with short epochs if that is needed to show something."""
    run = natural(trial)
    if not shows(ranks_of(trial, run)):
        run = shortened(trial) or run
    return run, ranks_of(trial, run)
