"""Judges the size of a gradient with no run on one device, from the reduction's factor and the weights in the loss."""

import math

from kvproof.script import explanations
from kvproof.script.judges import means, pieces
from kvproof.script.judges.comparison import Comparison
from kvproof.script.judges.finding import Finding, unjudged


def _sizes(step: Comparison, reduction: float) -> list[float]:
    """Return, for each term of the loss, the gradient over that of one mean over all ranks' elements."""
    return [reduction * weight for weight in means.loss_weights(step)]


def _has(step: Comparison, sizes: list[float], size: float) -> bool:
    return any(math.isclose(each, size, rel_tol=2 * step.floor) for each in sizes)


def is_one_mean(step: Comparison) -> bool:
    """Say whether the gradient is that of a mean over all ranks' elements, each with one weight."""
    reduction = None if step.ranks[0].mixes_ranks else pieces.reduction_factor(step)
    return reduction is not None and means.weighs_elements_alike(step) and _has(step, _sizes(step, reduction), 1)


def judge_mirrored(step: Comparison) -> Finding | None:
    """A replay on N ranks has whatever factor the ranks have. Return None if the gradient has no such factor."""
    reduction, devices = pieces.reduction_factor(step), len(step.ranks)
    if reduction is None:
        return unjudged("gradients", "the script refuses one device, and its reduction is no plain sum or mean")
    sizes = _sizes(step, reduction)
    if _has(step, sizes, 1):
        return None
    if step.is_about(reduction, 1):
        # The script's own constant, as in half a squared error, cannot be told from the device count.
        factor = next((factor for factor in (devices, 1 / devices) if _has(step, sizes, factor)), None)
        return explanations.scaled_loss(step, factor) if factor else None
    if _has(step, sizes, reduction) and step.named_factor(reduction):
        return explanations.scaled(step, reduction, step.names, step.actual / reduction)
    message = (
        f"the script refuses one device, and its reduction gives {reduction:.3g} x the mean of the ranks' gradients"
    )
    return unjudged("gradients", message)
