"""A pipeline's micro-batches, and the ranks' parts of a batch, add up to a mean over it.

One device runs the same schedule, and so shares a mistake in this. The weights in the loss show it all the same.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec.structs import replace

from kvproof.guest.protocol.events import Forward
from kvproof.script import explanations
from kvproof.script.judges import means
from kvproof.script.judges.comparison import Comparison
from kvproof.script.judges.finding import Finding, place, some, unjudged
from kvproof.script.judges.pieces import LEAST_FREEDOM
from kvproof.script.step import Step


def _with_a_loss(step: Step) -> Step:
    """Leave out the backward passes of earlier stages."""
    return replace(step, micro_batches=[each for each in step.micro_batches if each.loss is not None])


def multiples(step: Comparison) -> list[float]:
    """List what sums and means over the ranks and the micro-batches can multiply a gradient by, 1 first."""
    devices = step.trial.split.layout.devices
    passes = max(1, *(len(_with_a_loss(own).micro_batches) for own in step.ranks))
    counts = sorted({each * micro for each in range(1, devices + 1) if devices % each == 0 for micro in (1, passes)})
    return list(dict.fromkeys([1.0, *(a / b for a in counts for b in counts)]))


def _takes_a_mean(step: Step) -> bool:
    """One operator may take the loss and reduce it. A mean then has a gradient no larger than a squared error's."""
    for micro in step.micro_batches[:1]:
        for term in micro.terms.values():
            if not term.distance and term.weight < step.loss_scale:
                return True
            largest = max(term.weight, 2 * math.sqrt(term.weight * abs(micro.loss or 0.0)))
            if term.distance and term.from_scalar and term.total <= 1.01 * largest:
                return True
    return False


def _is_for_each_sample(step: Step, multiple: float) -> bool:
    """Say whether the loss is a mean over the samples, of a sum over the elements of each."""
    rows = next((call.samples for call in step.of(Forward) if call.training), 0) * len(step.micro_batches)
    terms = (term for micro in step.micro_batches[:1] for term in micro.terms.values() if not term.distance)
    return any(math.isclose(term.weight * multiple * rows, step.loss_scale, rel_tol=1e-2) for term in terms)


def judge(step: Comparison, runs: Sequence[Step], multiple: float, mistakes: Sequence[float]) -> Iterator[Finding]:
    """The gradient is `multiple` times that of the loss which these processes differentiate, on average.

    `mistakes` are the multiples of a mean that a slip can give. Any other may be a constant in the script's loss.
    """
    runs = list(map(_with_a_loss, runs))
    parts = means.summands(runs, times=multiple)
    if not parts and multiple != 1:
        reason = f"the gradient is {multiple:.3g} x that of the loss, which does not show what it is a mean over"
        yield unjudged("gradients", reason)
    if (
        any(part.has(1, step.floor) for part in parts)
        or not _takes_a_mean(runs[0])
        or _is_for_each_sample(runs[0], multiple)
    ):
        return
    sizes = [size for size in mistakes if parts and all(part.has(size, step.floor) for part in parts)]
    if parts and multiple != 1 and not sizes:
        if any(part.has(multiple, step.floor) for part in parts):  # beside smaller terms, which have constants
            sizes = [multiple]
        else:
            reason = f"the gradient is {multiple:.3g} x that of the loss, whose own constant hides if that is right"
            yield unjudged("gradients", reason)
    for size in sizes:
        message = f"the gradient is {size:.3g} x that of a mean over the whole batch"
        pattern = "a sum over micro-batches or ranks is never divided by their number, or is divided twice"
        # A half may be the script's own constant, as in half a squared error.
        verdict: Literal["fail", "warn"] = "warn" if size == 0.5 else "fail"
        yield Finding(verdict, "gradient-factor", message, explanations.line_of_loss(step), pattern=pattern)


def judge_engine(step: Comparison) -> Iterator[Finding]:
    """An engine divides the loss by the number of micro-batches. A script that does so too does it on one device."""
    passes, parts = step.ranks[0].micro, means.summands(step.ranks)
    if passes > 1 and parts and all(part.has(1 / passes, step.floor) for part in parts):
        pattern = "the engine's backward divides the loss by the number of micro-batches, so the script need not"
        for found in judge(step, step.ranks, 1.0, [1 / passes]):
            yield dataclasses.replace(found, pattern=pattern)


def judge_schedule(step: Comparison) -> Iterator[Finding]:
    """See what the replay of a pipeline made of its micro-batches' gradients after their backward passes."""
    if step.joined is None or len(passes := _with_a_loss(step.joined).micro_batches) < 2:
        return
    own = [
        each
        for each in step.joined.micro_batches
        if each.gradient and each.gradient.keys() == passes[0].gradient.keys()
    ]
    if len(own) != len(passes):
        return
    vectors = np.array([step.vector(each.gradient) for each in own]) / step.joined.loss_scale
    reached = step.vector(step.joined.before_scaling) if step.joined.before_scaling else step.expected
    reached = np.where(step.only([name for name in step.names if name in own[0].gradient]), reached, 0)
    weights = np.linalg.lstsq(vectors.T, reached, rcond=None)[0]
    if not vectors.any():  # this step is that of another stage's optimizer
        return
    if len(reached) < len(own) + LEAST_FREEDOM or step.misfits(reached, weights @ vectors):
        return
    fitting = (each for each in multiples(step) if not step.misfits(reached, each * vectors.sum(axis=0)))
    if multiple := next(fitting, None):
        counts = {len(passes), *(len(_with_a_loss(own).micro_batches) for own in step.ranks)} - {0, 1}
        mistakes = [size for count in sorted(counts) for size in (count, 1 / count)]
        yield from (each for each in judge(step, [step.joined], multiple, mistakes) if not each.unjudged)
    elif weights.min() > step.floor and weights.max() > 1.5 * weights.min() and not step.precision.endswith("16"):
        message, where = (
            "the micro-batches of one step have unequal weights",
            place(f"step {step.index + 1}", step.sites["backward"]),
        )
        pattern = "a schedule that scales its gradients scales those of an earlier call again: scale the loss instead"
        yield Finding(
            "fail",
            "wrong-weighting",
            message,
            where,
            some((f"{each:.3g}" for each in weights), 8),
            "equal ones",
            pattern,
        )
