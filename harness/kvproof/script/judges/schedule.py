"""The learning rate keeps one device's pace, counted in steps or in samples. Its size may scale with the devices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from kvproof.guest.protocol.epochs import LoaderUse
from kvproof.guest.protocol.schedules import Schedule
from kvproof.model.passing import Pass
from kvproof.model.record import Series
from kvproof.script.judges import run_length, schedule_length, short_runs
from kvproof.script.judges.finding import Finding, Outcome, place, skipped
from kvproof.script.judges.schedule_length import Span
from kvproof.script.recording import Step, Trace
from kvproof.script.sharding.survey import fed_calls
from kvproof.script.trial import Trial

_SLACK = 0.15  # of a position in the run: padding and whole batches change an epoch's length
_FEWEST_POINTS = 3
_COMPARED_EPOCHS = 16


@dataclass(frozen=True)
class _Curve:
    """The learning rate of one of an optimizer's parameter groups, step by step."""

    steps: list[Step]
    group: int = 0

    @property
    def rates(self) -> list[float]:
        return [dict(enumerate(step.rates)).get(self.group) or 0.0 for step in self.steps]

    @property
    def moves(self) -> bool:
        return len(set(self.rates)) > 1

    @property
    def advances(self) -> list[int]:
        """The scheduler's steps between each two optimizer steps."""
        counts = [max(each.steps for each in step.of(Schedule)) for step in self.steps if step.of(Schedule)]
        return [later - earlier for earlier, later in pairwise(counts)]

    @property
    def ticks(self) -> float:
        """Scheduler steps for each optimizer step, or 1 where the script sets the rate itself."""
        return float(np.mean(self.advances or 1))

    @property
    def site(self) -> str:
        return next((schedule.site for step in self.steps[::-1] for schedule in step.of(Schedule)), "")

    @property
    def follows_metric(self) -> bool:
        return any(schedule.follows_metric for step in self.steps for schedule in step.of(Schedule))


def _curve(trace: Trace, optimizer: int, group: int = 0, limit: int | None = None) -> _Curve:
    return _Curve([step for step in trace.steps[:limit] if step.optimizer == optimizer], group)


def _groups(trial: Trial) -> list[tuple[int, int]]:
    """List each optimizer's groups that one device starts with too, those whose rate moves first."""
    rank, count = trial.ranks[0], trial.in_step
    own, other = (
        {s.optimizer: len(s.rates) for s in reversed(run)} for run in (rank.steps[:count], trial.baseline.steps)
    )
    groups = [(each, group) for each in sorted(own) for group in range(min(own[each], other.get(each, 1)))]
    return sorted(groups, key=lambda each: not _curve(rank, each[0], each[1], count).moves)


def _proportional(actual: list[float], expected: list[float]) -> bool:
    count = min(len(actual), len(expected))
    own, other = np.array(actual[:count]), np.array(expected[:count])
    scale = own.max() / other.max() if count and own.max() and other.max() else 1.0
    return count >= min(len(actual), _FEWEST_POINTS) and bool(np.allclose(own, scale * other, rtol=1e-9, atol=0))


def _follows(actual: list[float], expected: list[float], pace: float, devices: int) -> bool:
    """Say whether the rate of each step is, but for one scale, near that of `expected` at `pace` times the step."""
    reach, positions = max(1.0, pace), [step * pace for step in range(len(actual))]
    spans = [
        (rate, expected[max(0, math.floor(at * (1 - _SLACK) - reach)) : math.ceil(at * (1 + _SLACK) + reach) + 1])
        for rate, at in zip(actual, positions, strict=True)
        if at < len(expected) - 1
    ]
    scales = {1.0, devices, devices**0.5, 1 / devices, actual[0] / expected[0] if expected and expected[0] else 1.0}
    return len(spans) >= _FEWEST_POINTS and any(
        all(min(near) * (1 - 1e-9) <= rate / scale <= max(near) * (1 + 1e-9) for rate, near in spans)
        for scale in scales
        if scale
    )


def _samples_ratio(trial: Trial, optimizer: int) -> float:
    """Return how many of one device's steps take as many samples as one step of the ranks."""
    own, other = (short_runs.steps_per_epoch(trace, optimizer) for trace in (trial.ranks[0], trial.baseline))
    if own and other:
        return other / own
    if trial.split.computes_apart:
        ranks, one = (
            sum(call.samples for step in steps for call in fed_calls(step))
            for steps in (trial.readers().at(0), trial.baseline.steps[:1])
        )
        return ranks / max(1, one)
    return sum(step.samples for step in trial.at(0)) / max(1, trial.baseline.steps[0].samples)


def baseline_steps_wanted(trial: Trial) -> int:
    """Return how far one device must run for its schedule to be compared by samples, or 0 if there is no need."""
    if not (trial.in_step and trial.baseline.steps) or trial.baseline.ending.how != "stopped":
        return 0
    for optimizer, group in _groups(trial):
        rates = _curve(trial.ranks[0], optimizer, group, trial.in_step).rates
        others = (_curve(trace, optimizer, group).rates for trace in (trial.joined_replay, trial.baseline))
        if not (any(_proportional(rates, other) for other in others) or schedule_length.ends(trial, optimizer)):
            return trial.steps * trial.devices
    return 0


def _other_pace(trial: Trial) -> str:
    return f"the schedule runs at another pace on {trial.devices} devices"


def _judge_curve(trial: Trial, optimizer: int, group: int, span: Span | None) -> Finding | Pass:
    actual, baseline = _curve(trial.ranks[0], optimizer, group, trial.in_step), _curve(trial.baseline, optimizer, group)
    joined, devices, rates = _curve(trial.joined_replay, optimizer, group), trial.devices, actual.rates
    expected = joined if len(joined.steps) >= min(len(rates), _FEWEST_POINTS) else baseline
    if actual.follows_metric:
        return skipped("the schedule follows a metric, so it has no pace of its own")
    if len(rates) < 2 or len(baseline.steps) < 2:
        return skipped("there are fewer than two steps to compare")
    if any(dict(enumerate(step.rates)).get(group) is None for step in actual.steps):
        return skipped("the optimizer shows no finite learning rate")
    count = min(len(rates), len(expected.rates))
    agrees = partial(Pass, {"learning rates": count})
    first = next((index for index in range(count) if not _proportional(rates[: index + 1], expected.rates)), 0)
    series = Series("learning rate", list(range(1, count + 1)), [*rates[:count]], [*expected.rates[:count]])
    values = f"learning rate {rates[first]:.6g}", f"learning rate {expected.rates[first]:.6g}"
    where = place(f"step {first + 1}", f"param_groups[{group}]" if group else "", actual.site)
    wrong = Finding("fail", "schedule-pace", _other_pace(trial), where, *values, series=series)
    if span and span.spans_baseline and not span.spans_ranks:
        return replace(
            wrong,
            where=actual.site or actual.steps[0].sites.get("step", ""),
            seen=f"the decay ends after {span.end:.0f} steps"
            + (f", and the scheduler advances {actual.ticks:g} times a step" if actual.ticks != 1 else ""),
            due=f"it ends with the run, after {span.length} steps, as one device's does after {span.baseline_length}",
            pattern="its length fits the run on one device only: count the steps that one rank takes",
        )
    if _proportional(rates, expected.rates) or _proportional(rates, baseline.rates):
        how = "follows one device's, step by step" if actual.moves else "stays constant"
        return agrees(summary=f"the learning rate {how}")
    if span and span.spans_ranks:
        return agrees(summary="the learning rate's decay ends with the run")
    ratio = _samples_ratio(trial, optimizer)
    runs_out = not any(rates[-2:]) and all(expected.rates[count - 2 : count])
    if span:
        by_samples = span.ends_after_as_many_samples(ratio) and not (span.counts_steps and not span.ends_alike)
    else:
        by_samples = _follows(rates, baseline.rates, ratio, devices) and not runs_out
    if ratio != 1 and by_samples:
        return agrees(summary="the learning rate follows one device's, sample by sample")
    if ratio != 1 and not span and len(rates) < _FEWEST_POINTS:
        return skipped("there are too few steps to compare the schedule sample by sample")
    if expected.ticks and actual.ticks != expected.ticks:
        ticks = f"{actual.ticks:.3g} times for each step, and {expected.ticks:.3g} on one device"
        return replace(wrong, pattern=f"the scheduler advances {ticks}")
    for pace in (devices, 1 / devices, devices**2, 1 / devices**2):
        if span.ends_after_as_many_samples(pace) if span else _follows(rates, baseline.rates, pace, devices):
            return replace(wrong, pattern=f"it runs at {pace:.3g} x the pace of one device")
    pairs = zip(rates, expected.rates, strict=False)
    if all(other <= own * (1 + 1e-9) <= other * devices * (1 + 2e-9) for own, other in pairs):
        summary = f"the learning rate stays between 1 and {devices} times one device's, as in a warm-up to a scaled one"
        return agrees(summary=summary)
    return replace(wrong, verdict="warn", message=f"the schedule has another shape on {devices} devices")


def _rates_by_epoch(trace: Trace, optimizer: int) -> list[float]:
    """Return the rate of each epoch's second step, which is surely no step of the epoch before."""
    passes = short_runs.training_passes(trace)
    starts = [index for index, step in enumerate(trace.steps) if any(use in passes for use in step.of(LoaderUse))]
    epochs = (_Curve([s for s in trace.steps[start:] if s.optimizer == optimizer][1:2]) for start in starts)
    return [rate for epoch in epochs for rate in epoch.rates]


def _judge_epochs(trial: Trial, optimizer: int) -> Iterator[Outcome]:
    """A scheduler that advances only between epochs, and then once for each rank, may be meant to or not."""
    curve = _curve(trial.ranks[0], optimizer)
    if curve.follows_metric or set(curve.advances) != {0, trial.devices}:
        return
    if curve.advances.count(trial.devices) >= len(short_runs.training_passes(trial.ranks[0])):
        return
    actual, expected = (
        _rates_by_epoch(run_length.run_short(trial, optimizer, devices, _COMPARED_EPOCHS)[0], optimizer)
        for devices in (trial.devices, 1)
    )
    count = min(len(actual), len(expected))
    for epoch in range(1, count):
        if not _proportional(actual[: epoch + 1], expected[: epoch + 1]):
            values = f"learning rate {actual[epoch]:.6g}", f"learning rate {expected[epoch]:.6g}"
            pattern = f"the scheduler advances {trial.devices} times for each epoch"
            where = place(f"epoch {epoch + 1}", curve.site)
            yield Finding("fail", "schedule-pace", _other_pace(trial), where, *values, pattern)
            return
    yield Pass({"learning rates": count})


def _span(trial: Trial, optimizer: int) -> Span | None:
    actual, baseline = _curve(trial.ranks[0], optimizer, limit=trial.in_step), _curve(trial.baseline, optimizer)
    if actual.follows_metric:
        return None
    return schedule_length.measure(trial, optimizer, same_ticks=round(actual.ticks) == round(baseline.ticks))


def judge(trial: Trial) -> Iterator[Outcome]:
    """Raises `NeedsShortRun` where the verdict depends on what comes after the steps that were checked."""
    if not (trial.in_step and trial.baseline.steps):
        yield skipped("the script took no step on one device" if trial.in_step else "the ranks took no step together")
        return
    if trial.first_uneven_step in range(trial.in_step):
        yield skipped("the ranks do not take their steps together")
        return
    groups = _groups(trial)
    spans = {optimizer: _span(trial, optimizer) for optimizer in dict(groups)}
    for optimizer, group in groups:
        yield _judge_curve(trial, optimizer, group, spans[optimizer])
    for optimizer, span in spans.items():
        yield from _judge_epochs(trial, optimizer)
        if span and span.unknown:
            has_epochs = short_runs.steps_per_epoch(trial.baseline, optimizer)
            way = "Give its --epochs, or raise --deadline" if has_epochs else "Check a run that ends within --steps"
            yield skipped(f"the run's length is unknown, so a decay sized for one device would not be seen. {way}")
