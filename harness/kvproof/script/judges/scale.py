"""Judges the size of a gradient with no replay to go by, from the reduction's factor and the weights in the loss."""

from msgspec.structs import replace

from kvproof.script import explanations
from kvproof.script.judges import means, pieces
from kvproof.script.judges.comparison import Comparison
from kvproof.script.judges.finding import Finding, unjudged


def weighs_as_one_device(step: Comparison) -> bool:
    """Say whether the gradient adds up the ranks' own so that each part of the loss has one device's weight.

    A mirrored trial has no such weights, and `judge_mirrored` goes over its steps.
    """
    reduction = None if step.ranks[0].mixes_ranks else pieces.reduction_factor(step)
    return reduction is not None and (step.trial.mirrored or means.weighs_as_the_baseline(step, step.ranks, reduction))


def judge_mirrored(step: Comparison) -> Finding | None:
    """A replay on N ranks has whatever factor the ranks have. Return None if the gradient shows no such factor."""
    reduction, devices = pieces.reduction_factor(step), len(step.ranks)
    if reduction is None:
        return unjudged("gradients", "the script refuses one device, and its reduction is no plain sum or mean")
    parts = means.summands(step.ranks, times=reduction)
    # Several backward passes may be the micro-batches of one mean, or losses of their own, as on real and fake samples.
    firsts = means.summands([replace(own, micro_batches=own.micro_batches[:1]) for own in step.ranks], times=reduction)
    if not parts or (step.is_about(reduction, 1) and firsts and all(part.has(1, step.floor) for part in firsts)):
        parts = firsts
    if not parts:
        return unjudged("gradients", "the script refuses one device, and its loss does not show what it is a mean over")
    others = [part for part in parts if not part.has(1, step.floor)]
    has_a_mean = len(others) < len(parts)
    if step.is_about(reduction, 1):
        # The script's own constant, as in half a squared error, cannot be told from the device count.
        doubtful = [part for part in others if part.has_unequal_counts or not has_a_mean]
        factor = next(
            (size for size in (devices, 1 / devices) for part in doubtful if part.has(size, step.floor)), None
        )
        return explanations.scaled_loss(step, factor) if factor else None
    if step.named_factor(reduction) and any(part.has(reduction, step.floor) for part in others):
        if has_a_mean:
            return explanations.scaled_loss(step, reduction)
        return explanations.scaled(step, reduction, step.names, step.actual / reduction)
    if has_a_mean:
        return None
    reason = (
        f"the script refuses one device, and its reduction gives {reduction:.3g} x the mean of the ranks' gradients"
    )
    return unjudged("gradients", reason)
