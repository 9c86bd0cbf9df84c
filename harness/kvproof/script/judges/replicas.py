"""Replicas start equal and stay equal: weights, optimizer state and learning rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kvproof.guest.protocol.events import Sketches
from kvproof.guest.protocol.schedules import Schedule
from kvproof.guest.protocol.updates import Stepped
from kvproof.model.passing import Pass
from kvproof.script.judges.finding import Finding, Outcome, place, skipped, some, unjudged
from kvproof.script.trial import Trial

# Replicas of DDP agree bit for bit. This leaves room for a reduction by hand that adds in another order on each rank.
ROUNDING = 16 * 2.0**-23


@dataclass(frozen=True)
class Split:
    """The first step at which some tensors differ between two ranks."""

    index: int
    rank: int
    names: list[str]
    size: float  # relative, in the first of them

    @property
    def seen(self) -> str:
        return f"rank {self.rank} is {self.size:.2g} (relative) from rank 0; they differ in {some(self.names)}"


def split(index: int, tensors: list[Sketches]) -> Split | None:
    """Compare the tensors that the ranks have in common."""
    for rank, own in enumerate(tensors[1:], 1):
        sizes = {}
        for name in (name for name in tensors[0] if own.get(name, tensors[0][name]) != tensors[0][name]):
            first, other = np.frombuffer(tensors[0][name]), np.frombuffer(own[name])
            if first.shape != other.shape:
                sizes[name] = 1.0
            elif np.isfinite(first).all() and np.isfinite(other).all():
                scale = max(float(np.linalg.norm(first)), float(np.linalg.norm(other)), 1e-300)
                sizes[name] = float(np.linalg.norm(first - other) / scale)
            elif np.isfinite(first).all() or np.isfinite(other).all():
                sizes[name] = math.inf
        if names := [name for name, size in sizes.items() if size > ROUNDING]:
            return Split(index, rank, names, sizes[names[0]])
    return None


def compared(tensors: list[Sketches]) -> list[str]:
    """Name the tensors of which `split` can tell: those that rank 0 shares with another, and that hold no NaN."""
    shared = (name for name in tensors[0] if any(name in own for own in tensors[1:]))
    return [name for name in shared if np.isfinite(np.frombuffer(tensors[0][name])).all()]


def first_split(trial: Trial, part: str) -> Split | None:
    splits = (split(index, [getattr(step, part) for step in trial.at(index)]) for index in range(trial.together))
    return next(filter(None, splits), None)


def shares_out_state(trial: Trial) -> bool:
    """Say whether each rank keeps optimizer state of its own, which its steps make into the same weights on all."""
    state = first_split(trial, "state")
    communicates = any(end.communicates for end in trial.ranks[0].of(Stepped))
    if not (state and communicates) or first_split(trial, "weights"):
        return False
    optimizers = [step.optimizer for step in trial.ranks[0].steps[: state.index + 1]]
    return optimizers.count(optimizers[-1]) <= 2  # the state is first seen before the second step


def state_split(trial: Trial) -> Split | None:
    return None if shares_out_state(trial) else first_split(trial, "state")


def _step(trial: Trial, index: int) -> str:
    return f"step {index + 1}" + " (the first epoch was ended early)" * (index >= trial.steps)


def _apart_at_start(trial: Trial) -> Split | None:
    """Each optimizer's weights are first seen at its own first step."""
    found = first_split(trial, "weights")
    optimizers = [step.optimizer for step in trial.ranks[0].steps]
    firsts = {optimizers.index(optimizer) for optimizer in optimizers[: trial.in_step]}
    return found if found and found.index in firsts else None


def unused_still_apart(trial: Trial) -> Split | None:
    """Compare the weights that start apart and take no part in training, at the last step that shows each."""
    first = [step.unused_weights for step in trial.at(0)]
    apart = [name for name in first[0] if split(0, [{name: own[name]} if name in own else {} for own in first])]
    last: list[Sketches] = [{} for _ in first]
    for index in range(1, trial.together):
        steps = trial.at(index)
        shown = [name for name in apart if all(name in step.unused_weights for step in steps)]
        for own, step in zip(last, steps, strict=True):
            own.update({name: step.unused_weights[name] for name in shown})
    return split(trial.together - 1, last)


def judge_start(trial: Trial) -> Iterator[Outcome]:
    if not trial.in_step:
        yield skipped("the ranks took no step together")
        return
    if found := _apart_at_start(trial):
        pattern = "seed all ranks alike or broadcast from rank 0, after any loading or re-initialisation"
        where = place("before the first step", found.names[0])
        yield Finding(
            "fail", "start-apart", "the replicas start from different weights", where, found.seen, "", pattern
        )
    if found := unused_still_apart(trial):
        message = "weights that training does not use, such as an EMA copy's, start apart and still differ"
        pattern = "copy them after the model is wrapped or broadcast"
        yield Finding("warn", "start-apart", message, found.names[0], found.seen, pattern=pattern)
    if found := first_split(trial, "buffers"):
        message, where = "the replicas hold different buffers", place("at the first step", found.names[0])
        yield Finding("warn", "start-apart", message, where, found.seen)
    count = len(compared([step.weights for step in trial.at(0)]))
    yield Pass({"weights": count}, summary=f"{count} tensors are equal on all ranks")


def _rates(trial: Trial) -> Iterator[tuple[int, Finding]]:
    uneven = trial.first_uneven_step
    for index in range(trial.together if uneven is None else uneven):
        steps = trial.at(index)
        site = next((schedule.site for schedule in steps[0].of(Schedule)), "")
        where = place(_step(trial, index), site)
        by_metric = any(schedule.follows_metric for schedule in steps[0].of(Schedule))
        pattern = "the schedule is stepped or set differently on some ranks"
        if by_metric:
            pattern = "the schedule follows a metric that is not reduced across the ranks"
        # Stages may have other parameter groups.
        alike = [step for step in steps if len(step.rates) == len(steps[0].rates) or not trial.split.places]
        if any(step.rates != steps[0].rates for step in alike):
            seen = "; ".join(
                f"rank {rank}: {some(f'{r:.4g}' for r in step.rates if r is not None)}"
                for rank, step in enumerate(steps)
            )
            message = "the ranks use different learning rates"
            yield index, Finding("fail", "learning-rate-drift", message, where, seen, "one learning rate", pattern)
            return
        metrics = [[schedule.metric for schedule in step.of(Schedule)] for step in steps]
        if by_metric and any(own != metrics[0] for own in metrics):
            message = "each rank gives the scheduler another metric, so their learning rates can diverge at any plateau"
            yield index, Finding("warn", "learning-rate-drift", message, where, pattern=pattern)


def judge_drift(trial: Trial) -> Iterator[Outcome]:
    """The first thing to differ between the ranks is named, since the rest follows from it."""
    if trial.together < 2:
        yield skipped("the ranks took fewer than two steps together")
        return
    found = list(_rates(trial))
    weights, state = first_split(trial, "weights"), state_split(trial)
    if apart := _apart_at_start(trial):
        yield from (finding for _, finding in found)
        yield unjudged("drift", f"the replicas start apart in {apart.names[0]}")
        return
    gradient = first_split(trial, "gradient")
    for diverged, cause, what in ((weights, "weights-drift", "weights"), (state, "state-drift", "optimizer states")):
        if diverged:
            pattern = "something updates, loads or resets them on some ranks only"
            if gradient and gradient.index < diverged.index:
                cause = why_gradients_part(trial, gradient.index)
                pattern = f"the ranks applied different gradients at step {gradient.index + 1}"
            where = place(f"before {_step(trial, diverged.index)}", diverged.names[0])
            finding = Finding("fail", cause, f"the replicas' {what} drift apart", where, diverged.seen, "", pattern)
            found.append((diverged.index, finding))
    # Weights that differ before a step diverged in the one before it, whose learning rate comes earlier still.
    failures = sorted((each for each in found if each[1].verdict == "fail"), key=lambda each: each[0])
    yield from (replace(finding, follows=True) for _, finding in failures)
    yield from (replace(finding, follows=True) for _, finding in found if finding.verdict != "fail")
    yield from _agreement(trial)


def _agreement(trial: Trial) -> Iterator[Outcome]:
    counts = {"weights": 0, "optimizer states": 0, "learning rates": 0}
    for index in range(1, trial.together):
        steps = trial.at(index)
        names = compared([step.weights for step in steps])
        if lost := [name for name in steps[0].gradient if name not in names and name in steps[0].weights]:
            problem = "is not finite" if lost[0] in steps[1].weights else "is held by rank 0 alone"
            yield unjudged("drift", f"before {_step(trial, index)}, {lost[0]} {problem}, so it cannot be compared")
        counts["weights"] += len(names)
        counts["optimizer states"] += len(compared([step.state for step in steps]))
        counts["learning rates"] += sum(rate is not None for rate in steps[0].rates)
    if shares_out_state(trial):
        del counts["optimizer states"]
    yield Pass(counts, ("weights",), f"the ranks agree before each of {trial.in_step} steps")


def why_gradients_part(trial: Trial, index: int) -> str:
    """Return the cause of a step's gradient being unequal across the ranks."""
    if trial.first_uneven_step == index:
        return "step-skipped"
    before = [step.before_clip or step.before_scaling for step in trial.at(index)]
    some_ranks_clip = len({bool(each) for each in before}) > 1
    return "clipping-differs" if some_ranks_clip or (before[0] and not split(index, before)) else "missing-reduction"
