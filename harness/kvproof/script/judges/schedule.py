"""The learning rate keeps one device's pace, counted in steps or in samples. Its size may scale with the devices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from kvproof.model.passing import Pass
from kvproof.model.record import Series
from kvproof.script.judges.finding import Finding, Outcome, place, skipped
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

_SLACK = 0.15  # of a position in the run: padding and whole batches change an epoch's length
_FEWEST_POINTS = 3


@dataclass(frozen=True)
class _Curve:
    """The rate of one of an optimizer's parameter groups, step by step."""

    steps: list[Step]
    group: int

    @property
    def rates(self) -> list[float]:
        return [dict(enumerate(step.rates)).get(self.group) or 0.0 for step in self.steps]

    @property
    def moves(self) -> bool:
        return len(set(self.rates)) > 1

    @property
    def ticks(self) -> float:
        """Scheduler steps for each optimizer step, or 1 where the script sets the rate itself."""
        if len(self.steps) < 2 or not (self.steps[0].schedules and self.steps[-1].schedules):
            return 1.0
        first, last = (max(schedule.steps for schedule in self.steps[end].schedules) for end in (0, -1))
        return (last - first) / (len(self.steps) - 1)


def _curve(trace: Trace, optimizer: int, group: int, limit: int | None = None) -> _Curve:
    return _Curve([step for step in trace.steps[:limit] if step.optimizer == optimizer], group)


def _groups(trial: Trial) -> list[tuple[int, int]]:
    """List each optimizer's groups that one device starts with too, those whose rate moves first."""
    rank, count = trial.ranks[0], trial.in_step
    own, other = (
        {s.optimizer: len(s.rates) for s in reversed(run)} for run in (rank.steps[:count], trial.baseline.steps)
    )
    groups = [(each, group) for each in sorted(own) for group in range(min(own[each], other.get(each, 1)))]
    return sorted(groups, key=lambda each: not _curve(rank, each[0], each[1], count).moves)


def _proportional(seen: list[float], due: list[float]) -> bool:
    count = min(len(seen), len(due))
    own, other = np.array(seen[:count]), np.array(due[:count])
    scale = own.max() / other.max() if count and own.max() and other.max() else 1.0
    return count >= min(len(seen), _FEWEST_POINTS) and bool(np.allclose(own, scale * other, rtol=1e-9, atol=0))


def _follows(seen: list[float], due: list[float], positions: list[float], devices: int) -> bool:
    """Say whether each rate is, but for one scale, that of `due` near the given position."""
    reach = max(1.0, positions[1] - positions[0]) if len(positions) > 1 else 1.0
    spans = [
        (rate, due[max(0, math.floor(at * (1 - _SLACK) - reach)) : math.ceil(at * (1 + _SLACK) + reach) + 1])
        for rate, at in zip(seen, positions, strict=False)
        if at * (1 + _SLACK) + reach < len(due) or at < len(due) - 1
    ]
    scales = {1.0, devices, devices**0.5, 1 / devices, seen[0] / due[0] if due and due[0] else 1.0}
    return len(spans) >= _FEWEST_POINTS and any(
        all(min(near) * (1 - 1e-9) <= rate / scale <= max(near) * (1 + 1e-9) for rate, near in spans)
        for scale in scales
        if scale
    )


def _planned_steps(*traces: Trace) -> float:
    """Return the steps of the whole run, or 0 if its loops do not show them, as when one rank loads for all."""
    if not all(trace.epochs and trace.epochs[0].complete for trace in traces):
        return 0
    epoch = traces[0].epochs[0]
    return epoch.planned_epochs * epoch.batches / max(1, traces[0].steps[0].micro)


def _horizon(trial: Trial, seen: _Curve, alone: _Curve) -> tuple[bool, str, str] | None:
    """Find a number that spans the whole run on one device. Say whether it does on N, what it is, and what is due."""
    planned, planned_alone = _planned_steps(*trial.ranks), _planned_steps(trial.baseline)
    if not (planned and planned_alone and alone.ticks == 1 and seen.ticks):
        return None
    slack = trial.baseline.epochs[0].planned_epochs + 1  # a last short batch in each epoch may be counted or not
    held = [{n: v for each in c.steps[0].schedules for n, v in each.lengths.items()} for c in (seen, alone)]
    variables = [trial.ranks[0].steps[0].lengths, trial.baseline.steps[0].lengths] if seen.moves else [{}, {}]
    for own, other in (held, variables):
        names = [name for name in own if abs(other.get(name, 0) - planned_alone) < min(slack, planned_alone / 4)]
        if names:
            fits = any(abs(own[name] / seen.ticks - planned) <= max(slack, planned / 4) for name in names)
            ticks = f", and the scheduler advances {seen.ticks:g} times a step" * (seen.ticks != 1)
            return fits, f"{names[0]} is {own[names[0]]}{ticks}", f"a schedule that spans the {planned:g} steps"
    return None


def _counts_steps(trial: Trial, seen: _Curve) -> bool:
    """Say whether the run takes as many steps on any number of devices. Then its schedule must count steps too."""
    rank, alone = trial.ranks[0], trial.baseline
    if alone.ending.how == "returned" and rank.ending.how == "returned":
        return len(alone.steps) == len(rank.steps)
    own, other = rank.steps[0], alone.steps[0]
    lengths = {length for schedule in seen.steps[0].schedules for length in schedule.lengths.values()}
    limits = {
        count for name, count in own.lengths.items() if "max" in name.lower() and other.lengths.get(name) == count
    }
    return own.loop_turns == other.loop_turns >= trial.in_step or bool(lengths & limits)


def _samples_ratio(trial: Trial) -> float:
    """Return how many of one device's steps take as many samples as one step of the ranks."""
    own, other = _planned_steps(*trial.ranks), _planned_steps(trial.baseline)
    if own and other:
        return other / own
    return sum(step.samples for step in trial.at(0)) / max(1, trial.baseline.steps[0].samples)


def steps_wanted_alone(trial: Trial) -> int:
    """Return how far one device must run for its schedule to be compared by samples, or 0 if there is no need."""
    if not (trial.in_step and trial.baseline.steps) or trial.baseline.ending.how != "stopped":
        return 0
    for group in _groups(trial):
        if not _proportional(
            _curve(trial.ranks[0], *group, trial.in_step).rates, _curve(trial.joined_replay, *group).rates
        ):
            return trial.steps * trial.devices
    return 0


def _judge_curve(trial: Trial, optimizer: int, group: int) -> Finding | Pass:
    seen, alone = _curve(trial.ranks[0], optimizer, group, trial.in_step), _curve(trial.baseline, optimizer, group)
    joint, devices, rates = _curve(trial.joined_replay, optimizer, group), trial.devices, seen.rates
    due = joint if len(joint.steps) >= min(len(rates), _FEWEST_POINTS) else alone
    if any(schedule.follows_metric for step in seen.steps for schedule in step.schedules):
        return skipped("the schedule follows a metric, so it has no pace of its own")
    if len(rates) < 2 or len(alone.steps) < 2:
        return skipped("there are fewer than two steps to compare")
    if any(dict(enumerate(step.rates)).get(group) is None for step in seen.steps):
        return skipped("the optimizer shows no finite learning rate")
    count = min(len(rates), len(due.rates))
    agrees = partial(Pass, {"learning rates": count})
    first = next((index for index in range(count) if not _proportional(rates[: index + 1], due.rates)), 0)
    site = next((schedule.site for schedule in seen.steps[-1].schedules), "")
    series = Series("learning rate", list(range(1, count + 1)), [*rates[:count]], [*due.rates[:count]])
    message = f"the schedule runs at another pace on {devices} devices"
    values = f"rate {rates[first]:.6g}", f"rate {due.rates[first]:.6g}"
    where = place(f"step {first + 1}", f"param_groups[{group}]" * bool(group), site)
    wrong = Finding("fail", "schedule-pace", message, where, *values, series=series)
    horizon = _horizon(trial, seen, alone)
    if horizon and not horizon[0]:
        pattern = "its length fits the run on one device only: count the steps that one rank takes"
        return replace(wrong, where=site, seen=horizon[1], due=horizon[2], pattern=pattern)
    if _proportional(rates, due.rates) or _proportional(rates, alone.rates):
        return agrees(
            summary="the rate follows one device's, step by step" if seen.moves else "the rate stays constant"
        )
    ratio, indices = _samples_ratio(trial), range(len(rates))
    runs_out = not any(rates[-2:]) and all(due.rates[count - 2 : count])
    by_samples = list(accumulate([0.0, *(ratio for _ in indices[1:])]))
    if (
        ratio != 1
        and not (_counts_steps(trial, seen) or runs_out)
        and _follows(rates, alone.rates, by_samples, devices)
    ):
        return agrees(summary="the rate follows one device's, sample by sample")
    if horizon:
        return agrees(summary="the schedule spans the whole run, as it does on one device")
    if due.ticks and seen.ticks != due.ticks:
        pattern = f"the scheduler advances {seen.ticks:.3g} times for each step, and {due.ticks:.3g} on one device"
        return replace(wrong, pattern=pattern)
    for pace in (devices, 1 / devices, devices**2, 1 / devices**2):
        if _follows(rates, alone.rates, [index * pace for index in indices], devices):
            return replace(wrong, pattern=f"it runs at {pace:.3g} x the pace of one device")
    if all(
        other <= own * (1 + 1e-9) <= other * devices * (1 + 2e-9) for own, other in zip(rates, due.rates, strict=False)
    ):
        return agrees(
            summary=f"the rate stays between 1 and {devices} times one device's, as when it warms up to a scaled one"
        )
    return replace(wrong, verdict="warn", message=f"the schedule has another shape on {devices} devices")


def judge(trial: Trial) -> Iterator[Outcome]:
    if not (trial.in_step and trial.baseline.steps):
        yield skipped("the script took no step on one device" if trial.in_step else "the ranks took no step together")
        return
    if trial.first_uneven_step in range(trial.in_step):
        yield skipped("the ranks do not take their steps together")
        return
    for group in _groups(trial):
        yield _judge_curve(trial, *group)
