"""A loss scaler's factor leaves no trace in the update, and the ranks answer an overflow as one.

Both are judged from a probe: the ranks' first steps again with a lower scale, and then an overflow on the last rank.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Clip, Collective, Sketches, Update
from kvproof.guest.protocol.updates import Scaled, ScaleUpdated, Stepped, Unscaled
from kvproof.model.passing import Pass
from kvproof.script.judges.comparison import Vector, is_finite, norm
from kvproof.script.judges.finding import Finding, NeedsMore, Outcome, place, skipped
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

_STEPS_AT_LOWER_SCALE = 3
_SAME_LOSS = 1e-3  # relative
# The scale is a power of two, so only an underflow in float16 or a card's order of addition changes the gradient.
_TOLERANCE, _TOLERANCE_IN_FLOAT16 = 0.02, 0.2


@dataclass
class NeedsScalerProbe(NeedsMore):
    rescale_after: int  # iterations of the scaler, which overflow as it comes down from its first scale
    overflow_at: int  # steps


def _flat(sketches: Sketches, names: list[str]) -> Vector:
    return np.frombuffer(b"".join(sketches[name] for name in names))


def _apart(one: Sketches, other: Sketches) -> tuple[float, float, float]:
    """Return the norms of what two runs have in common, and the relative distance."""
    names = [name for name in one if len(one[name]) == len(other.get(name, b""))]
    first, second = _flat(one, names), _flat(other, names)
    return norm(first), norm(second), norm(first - second) / (max(norm(first), norm(second)) or 1.0)


def _change(trace: Trace, index: int) -> Sketches:
    return {
        name: (np.frombuffer(after) - np.frombuffer(end.before[name])).tobytes()
        for end in trace.of(Stepped)
        if end.index == index
        for name, after in end.after.items()
    }


def _losses(steps: list[Step]) -> list[float]:
    return [event.loss for step in steps for event in step.of(Scaled) if event.loss is not None]


def _is_still_scaled(own: Step, probed: Step, scales: tuple[float, float]) -> bool:
    first, second, _ = _apart(own.gradient, probed.gradient)
    return math.isclose(first / (second or math.inf), scales[0] / scales[1], rel_tol=0.1)


def _leak(own: Step, probed: Step, index: int, scales: tuple[float, float]) -> Finding:
    first, second, error = _apart(own.gradient, probed.gradient)
    written = next((event.changed_at for event in probed.of(Unscaled) if event.changed_at), "")
    first_seen = next((event for event in own.events if isinstance(event, Clip | Unscaled)), None)
    site = own.sites.get("step", "")
    if _is_still_scaled(own, probed, scales):
        message = "the optimizer gets a gradient that is still multiplied by the loss scale"
        pattern = "step through scaler.step(optimizer), which unscales the gradients that this optimizer holds"
    elif own.clip_is_finite and isinstance(first_seen, Clip):
        message, site = "the gradient is clipped while it is still multiplied by the loss scale", own.sites["clip"]
        pattern = "call scaler.unscale_(optimizer) before clipping"
    else:
        message, site = "the gradient that the optimizer gets depends on the loss scale", written or site
        pattern = (
            "unscale exactly once, with scaler.unscale_(optimizer), before anything clips or changes the gradients"
        )
    seen = (
        f"norm {first:.4g} at loss scale {scales[0]:g}, and {second:.4g} at {scales[1]:g}; relative error {error:.2g}"
    )
    where = place(f"step {index + 1}", site)
    return Finding("fail", "loss-scale-leaks", message, where, seen, "one gradient at any scale", pattern)


def _at_lower_scale(trial: Trial, first: int, last: int) -> Iterator[Outcome]:
    """Compare the steps for as long as both runs compute the same losses."""
    own, probe, compared = trial.ranks[0], trial.scaler_probe[0], 0
    for index in range(first, min(last, len(probe.steps))):
        step, probed = own.steps[index], probe.steps[index]
        losses = _losses(own.steps[: index + 1]), _losses(probe.steps[: index + 1])
        if len(losses[0]) != len(losses[1]) or not np.allclose(*losses, rtol=_SAME_LOSS, atol=0):
            break
        if step.optimizer != probed.optimizer or not (is_finite(step.gradient) and is_finite(probed.gradient)):
            break
        before = [[event.scale for each in run.steps[: index + 1] for event in each.of(Scaled)] for run in (own, probe)]
        if not before[0] or before[0][-1] == before[1][-1]:
            continue
        tolerance = _TOLERANCE_IN_FLOAT16 if "float16" in step.precision else _TOLERANCE
        scales = before[0][-1], before[1][-1]
        unscales_inside = (
            not all(end.stock for end in own.of(Stepped) if end.index == index)
            and _is_still_scaled(step, probed, scales)
            and _apart(_change(own, index), _change(probe, index))[2] <= tolerance
        )
        if _apart(step.gradient, probed.gradient)[2] > tolerance and not unscales_inside:
            yield _leak(step, probed, index, scales)
            return
        compared += 1
    if compared:
        yield Pass({"steps at another loss scale": compared}, summary="a lower loss scale changes no update")
    else:
        yield skipped("a run at a lower loss scale did not repeat the first losses, so the two were not compared")


def _after_overflow(trace: Trace) -> list[Message]:
    start = next((at for at, event in enumerate(trace.log) if isinstance(event, Scaled) and event.provoked), None)
    return [] if start is None else trace.log[start:]


def _decisions(events: list[Message]) -> list[Scaled | Update]:
    """List the passes and the updates that were really made, up to the first pass of the next iteration."""
    found: list[Scaled | Update] = []
    ended = False
    for event in events:
        ended |= isinstance(event, ScaleUpdated)
        if isinstance(event, Scaled) or (isinstance(event, Update) and not event.scaler_skips):
            found.append(event)
        if ended and isinstance(event, Scaled):
            break
    return found


def _reduces_scaled_gradients(events: list[Message]) -> bool:
    for event in events:
        if isinstance(event, Unscaled | Update):
            break
        if (
            isinstance(event, Collective)
            and "reduce" in event.name
            and (event.inside == "backward" or event.of_gradients)
        ):
            return True
    return False


def _after_provoked_overflow(trial: Trial) -> Iterator[Outcome]:
    logs, last = list(map(_after_overflow, trial.scaler_probe)), trial.devices - 1
    decisions = list(map(_decisions, logs))
    early = _reduces_scaled_gradients(logs[0])
    pattern = "reduce the gradients before scaler.unscale_() or scaler.step() looks for an overflow"
    if early:
        pattern = (
            "each rank looks only at its own part of the gradient: all-reduce found_inf, as ShardedGradScaler does"
        )
    together = list(zip(*decisions, strict=False))
    moment = f"after an overflow that kvproof provoked on rank {last}"
    for events in together:
        stepping = [rank for rank, event in enumerate(events) if isinstance(event, Update)]
        if 0 < len(stepping) < len(events):
            skipping = next(rank for rank in range(len(events)) if rank not in stepping)
            update = events[stepping[0]]
            spoilt = isinstance(update, Update) and not is_finite(update.gradient)
            seen = f"rank {skipping} skips it, and rank {stepping[0]} steps" + " with an infinite gradient" * spoilt
            message, where = "the loss scalers do not agree to skip a step", place(moment, update.site)
            yield Finding("fail", "skip-not-unanimous", message, where, seen, "all ranks skip it", pattern)
            return
    scales = [event.scale for event in together[-1] if isinstance(event, Scaled)] if len(together) > 1 else []
    if len(set(scales)) > 1 and early:
        site = next((event.site for event in logs[0] if isinstance(event, ScaleUpdated)), "")
        message = "the ranks' loss scales part, so gradients of unequal scales are added up"
        seen = "; ".join(f"rank {rank}: {scale:g}" for rank, scale in enumerate(scales))
        yield Finding("fail", "skip-not-unanimous", message, place(moment, site), seen, "one scale", pattern)
        return
    updates = [event for own in decisions for event in own if isinstance(event, Update)]
    ends = [event for log in logs for event in log if isinstance(event, Stepped)]
    spoilers = [event for event in updates if not is_finite(event.gradient)]
    if spoilers and not all(is_finite(end.after) for end in ends):
        message, seen = "no rank skips the step, so the overflow reaches the weights", "weights that are not finite"
        pattern = "step through scaler.step(optimizer), after the gradients have been reduced"
        yield Finding("warn", "overflow-applied", message, place(moment, spoilers[0].site), seen, "no update", pattern)
    elif not scales:
        ending = trial.scaler_probe[last].ending
        reason = f"crashed on it ({place(ending.error, ending.site)})" if ending.how == "crashed" else "ended too soon"
        yield skipped(f"what the ranks do after an overflow on one of them was not seen, since the script {reason}")
    elif spoilers or _was_noticed(trial, decisions):
        yield Pass({"provoked overflows": 1}, summary="all ranks skip a step that overflows on one")
    else:
        yield skipped("an overflow that was provoked on one rank reached no optimizer")


def _was_noticed(trial: Trial, decisions: list[list[Scaled | Update]]) -> bool:
    """Say whether a scale fell, or the script went on without an update where it usually makes one."""
    scales = [[event.scale for event in own if isinstance(event, Scaled)] for own in decisions]
    passes = max(len(step.of(Scaled)) for step in trial.ranks[0].steps[1:] or trial.ranks[0].steps)
    in_a_row = next((at for at, event in enumerate(decisions[0]) if isinstance(event, Update)), len(decisions[0]))
    return any(own[-1] < own[0] for own in scales) or in_a_row > passes


def judge(trial: Trial, *, together: bool) -> Iterator[Outcome]:
    """Raises `NeedsScalerProbe` for a script with a loss scaler. `together` says that the ranks do not part anyway."""
    steps = trial.ranks[0].steps[: trial.in_step]
    first = next((index for index, step in enumerate(steps) if not step.scaler_skips), None)
    if first is None or not any(step.of(Scaled) for step in steps):
        return
    last = first + min(max(len(steps) - first - 2, 1), _STEPS_AT_LOWER_SCALE)
    if not trial.scaler_probe:
        raise NeedsScalerProbe(sum(len(step.of(ScaleUpdated)) for step in steps[: first + 1]), last)
    yield from _at_lower_scale(trial, first, last)
    if together:
        yield from _after_provoked_overflow(trial)
