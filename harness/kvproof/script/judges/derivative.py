"""Judges the gradient of a split model that refuses one device, against the slope of the ranks' own loss.

Two more runs move every weight a little, in opposite directions, and anew at each step. Their losses differ by the
gradient times that move. A move is made of a sketch's signs, so the sketches give that product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvproof.guest.protocol.shards import nudge_signs
from kvproof.model.passing import Pass
from kvproof.script import explanations
from kvproof.script.judges import joint_clipping, loss_size, means
from kvproof.script.judges.comparison import FLOORS, Comparison, Vector, lowest_precision, norm
from kvproof.script.judges.finding import Finding, NeedsMore, Outcome, place, skipped, some, unjudged
from kvproof.script.recording import Trace
from kvproof.script.sharding.kinds import weight_kinds
from kvproof.script.trial import Trial

STEPS = 16
_FEWEST_STEPS = 6
_MOVE, _LARGEST_MOVE = 3e-4, 3e-3  # of each element: of a weight whose gradient has the usual size, and of any
_TOLERANCE = 0.03  # of a step's usual change in the loss. A move may tip a ReLU, and now and then a router
_ROUNDINGS = 4
_LARGEST_NOISE = 0.1


class NeedsNudges(NeedsMore):
    def __init__(self, sizes: dict[str, float]) -> None:
        super().__init__(sizes)
        self.sizes = sizes


def applies(trial: Trial) -> bool:
    return trial.mirrored and trial.split.layout.data < trial.split.layout.devices


def _sizes(trial: Trial) -> dict[str, float]:
    """Move a weight less where its gradient is large, so that each has about as much say."""
    steps = trial.ranks[0].steps[: min(trial.in_step, 4)]
    gradients = {name: each for step in steps[::-1] for name, each in (step.gradient | step.before_clip).items()}
    norms = {name: size for name, each in gradients.items() if math.isfinite(size := norm(np.frombuffer(each)))}
    usual = float(np.median([size for size in norms.values() if size] or [1.0]))
    names = {*norms, *(name for step in steps[1:] for name in step.weights)}
    return {name: min(_LARGEST_MOVE, _MOVE * usual / (norms.get(name) or usual)) for name in sorted(names)}


def _loss(ranks: list[Trace], index: int) -> float:
    """Return the mean, over the ranks that have one, of the loss that a step differentiates."""
    steps = [rank.steps[index] for rank in ranks]
    losses = [[each.loss / step.loss_scale for each in step.micro_batches if each.loss is not None] for step in steps]
    return float(np.mean([sum(own) for own in losses if own])) if any(losses) else math.nan


@dataclass(frozen=True)
class _Slopes:
    names: list[str]
    seen: Vector  # by step: how far the loss moved
    foretold: Vector  # by step and weight: how far the gradient says
    noise: Vector

    def errors(self, factors: Vector) -> Vector:
        """Return each step's error over its tolerance, if the weights' gradients are these multiples of the slope."""
        parts = self.foretold / factors
        usual = math.sqrt(np.mean(np.sum(parts**2, axis=1)))
        return np.asarray(np.abs(self.seen - parts.sum(axis=1)) / (_TOLERANCE * usual + self.noise))

    def fits(self, factors: Vector) -> bool:
        errors = self.errors(factors)
        return bool(np.median(errors) <= 0.5 and np.mean(errors <= 1) >= 0.7)


def _slopes(trial: Trial, sizes: dict[str, float]) -> _Slopes:
    up, down = trial.nudged
    count = min(len(rank.steps) for rank in (*up, *down))
    starts = [index for index in range(count) if any(rank.steps[index].differentiated for rank in up)]
    unit = FLOORS[lowest_precision(up[0].steps)] / 256
    rows = []
    for start, end in zip(starts, [*starts[1:], count], strict=True):  # several optimizers may share a backward pass
        parts = dict.fromkeys(sizes, 0.0)
        for step in (step for ranks in (up, down) for step in ranks[0].steps[start:end]):
            for name in step.gradient.keys() & sizes.keys():
                sketch = np.frombuffer((step.gradient | step.before_clip)[name])
                parts[name] += sizes[name] * float(sketch @ nudge_signs(name, start)[: len(sketch)])
        loss = _loss(up, start)
        rows.append([loss - _loss(down, start), _ROUNDINGS * unit * abs(loss), *parts.values()])
    table = np.array([row for row in rows if np.isfinite(row).all()]).reshape(-1, 2 + len(sizes))
    return _Slopes(list(sizes), table[:, 0], table[:, 2:], table[:, 1])


def _in_part(step: Comparison, slopes: _Slopes) -> Finding | None:
    """Look for some weights whose gradient is another multiple of the slope than the others' is."""
    factors, found = loss_size.multiples(step), []
    for kind in weight_kinds(step.trial, slopes.names):
        chosen = np.isin(slopes.names, kind)
        for rest, factor in ((rest, factor) for rest in factors for factor in factors[1:]):
            if slopes.fits(multiples := np.where(chosen, factor * rest, rest)):
                found.append((round(float(np.median(slopes.errors(multiples))), 2), rest != 1, factor, kind))
    if not found:
        return None
    _, _, factor, kind = min(found)
    message = f"the gradient of {some(kind)} is {factor:.3g} x what the loss's slope and the other weights' show"
    pattern = "something is summed that each rank has whole already, or is divided by the size of the wrong group"
    return Finding("fail", "gradient-factor", message, place(kind[0], step.sites.get("backward", "")), pattern=pattern)


def _losses_apart(step: Comparison) -> Finding | None:
    """Ranks that split a layer have one loss, or else parts of one, of which their gradient would be the slope."""
    trial = step.trial
    for rank in range(trial.devices):
        peer = trial.split.layout.group(rank, "tensor")[0]
        one, other = (_loss([trial.ranks[each]], step.index) for each in (peer, rank))
        if abs(one - other) > step.floor * abs(one):
            message = f"ranks {peer} and {rank} split the same layers, and get different losses"
            pattern = (
                "weights that each holds whole start apart, they read different batches, or a collective is missing"
            )
            return Finding(
                "fail",
                "gradient-differs",
                message,
                explanations.line_of_loss(step),
                f"{one:.6g} and {other:.6g}",
                "one loss",
                pattern,
            )
    return None


def judge(trial: Trial, count: int) -> Iterator[Outcome]:
    """Raises `NeedsNudges`. `count` is the number of steps at which the ranks agree."""
    for index in range(count):
        losses = Comparison(trial.with_a_loss(), index, before_clip=False)
        if len(losses.ranks) > 1 and (counts := means.unequal_counts(losses)):
            yield explanations.mean_of_means(losses, counts, usual=False)
            return
    if not trial.nudged:
        raise NeedsNudges(_sizes(trial))
    slopes, probe = _slopes(trial, _sizes(trial)), trial.with_ranks(trial.nudged[0])
    steps = [
        Comparison(each, index, before_clip=True)
        for each, end in ((trial, count), (probe, probe.together))
        for index in range(end)
    ]
    if found := joint_clipping.judge(steps):
        yield found
    refusal = "the script refuses one device, and"
    if len(slopes.seen) < _FEWEST_STEPS:
        yield unjudged(
            "gradients", f"{refusal} fewer than {_FEWEST_STEPS} of its steps show a loss to take the slope of"
        )
    elif np.median(slopes.noise) > _LARGEST_NOISE * np.median(np.abs(slopes.seen)):
        yield unjudged("gradients", f"{refusal} rounding hides the slope of its loss. Check it in float32")
    elif multiple := next(
        (each for each in loss_size.multiples(steps[0]) if slopes.fits(np.full(len(slopes.names), each))), 0
    ):
        yield from loss_size.judge(steps[0], trial.with_a_loss().at(0), multiple, loss_size.multiples(steps[0])[1:])
        summary = f"{len(slopes.seen)} steps match the slope of the ranks' own loss, within {_TOLERANCE:.0%}"
        yield Pass({"steps against the loss's slope": len(slopes.seen)}, summary=summary)
        yield skipped(
            "the script refuses one device, so a mistake in how its ranks compute the loss would not be seen. "
            "Have it take the sizes of its groups from the world size"
        )
    else:
        yield (
            _in_part(steps[0], slopes)
            or _losses_apart(steps[0])
            or unjudged(
                "gradients",
                f"{refusal} its gradient is not the slope of its loss. A detached tensor can explain that",
            )
        )
