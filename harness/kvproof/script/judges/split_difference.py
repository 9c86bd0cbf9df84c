"""Judges a step at which the joined replay disagrees with ranks that split the model.

The replay has the ranks' weights as kvproof placed them, and their data. So a difference is the script's only if that
placing is certain, or if some weight's gradient shows that both computed the same.
"""

import math

import numpy as np

from kvproof.model.passing import Pass
from kvproof.script import explanations
from kvproof.script.judges import difference, means, pieces
from kvproof.script.judges.comparison import FEWEST_TO_BE_PARALLEL, Comparison, norm
from kvproof.script.judges.finding import Finding, skipped, some, unjudged
from kvproof.script.sharding.survey import weights_of
from kvproof.script.trial import Trial

_KINK = 0.05


def _computes_the_same(step: Comparison) -> bool:
    """Say whether the forward passes were alike, as a gradient of the same direction or the same loss shows."""
    losses = _losses(step)
    same_loss = (
        losses is not None and math.isclose(*losses, rel_tol=step.floor / 8) and not step.precision.endswith("16")
    )
    return step.has_a_parallel or (same_loss and step.joined_is_fed)


def confirms(trial: Trial) -> bool:
    """Say whether the first steps bear out a guess at where the shards lie."""
    steps = (Comparison(trial, index, before_clip=False) for index in range(min(trial.in_step, 3)))
    return any(step.has_a_parallel for step in steps)


def _losses(step: Comparison) -> tuple[float, float] | None:
    """Return the loss that the last stage's ranks differentiate between them, and one device's."""
    layout = step.trial.split.layout
    last = [own for rank, own in enumerate(step.ranks) if layout.index(rank, "pipeline") == layout.pipeline - 1]
    totals = [
        [each.loss for each in own.micro_batches if each.loss is not None] for own in filter(None, [*last, step.joined])
    ]
    if step.joined is None or not all(totals):
        return None
    # The ranks' losses may be parts of a sum, over some or all of them.
    mean, one = float(np.mean([sum(each) for each in totals[:-1]])), sum(totals[-1])
    return min(
        (mean * each for each in range(1, len(last) + 1) if len(last) % each == 0), key=lambda each: abs(each - one)
    ), one


def _scaled(step: Comparison, factor: float, names: list[str]) -> Finding:
    layout = step.trial.split.layout
    size = step.named_factor(factor) or f"{factor:.4g} x the expected one"
    message = f"the gradient{'' if names == step.names else ' of ' + some(names)} is {size}"
    if not step.named_factor(factor):
        pattern = "a norm that scales it, as in clipping, may be of one rank's part, or count a replicated weight twice"
    elif names != step.names and layout.expert > 1 and factor > 1:
        pattern = "an expert's gradient adds up the losses of all ranks that send it tokens: divide it by their number"
    elif factor > 1:
        pattern = "something is summed that each rank has whole already, or a sum is never divided"
    else:
        pattern = "something is averaged that should be summed, or is divided by the size of the wrong group"
    return explanations.finding(
        step, "fail", "gradient-factor", message, pattern, "manual reduction", expected=step.expected
    )


def clipped_by_hand(step: Comparison) -> Finding | None:
    """The script scales its gradient by a number of its own, and it was one device's until then."""
    scaling = next((own for own in step.ranks if own.before_scaling), None)
    if scaling is None or step.joined is None or step.before_clip:
        return None
    before, expected = (step.vector(own.gradient | own.before_scaling) for own in (scaling, step.joined))
    scaled = step.factor(step.expected)
    if step.misfits(before, expected) or step.is_blurred or (scaled and step.named_factor(scaled[0])):
        return None
    message = "the gradient is right until the script scales it, as in clipping, and unlike one device's after that"
    site = scaling.sites["scaling"]
    return explanations.finding(
        step, "fail", "clipping-differs", message, explanations.WHOLE_NORM, expected=step.expected, site=site
    )


def _of_the_loss(step: Comparison, *, usual: bool) -> Finding | None:
    """Ranks that each compute a part of the loss may each divide by their own count."""
    parts = Comparison(step.trial.with_a_loss(), step.index, before_clip=step.before_clip)
    counts = means.unequal_counts(parts) if len(parts.ranks) > 1 else None
    return explanations.mean_of_means(step, counts, usual=usual, expected=step.expected) if counts else None


def _differs(step: Comparison) -> Finding:
    names, factors, losses = step.misfits(step.actual, step.expected), step.factors, _losses(step)
    cause, message = "gradient-differs", f"the gradient of {some(names)} differs from the one-device gradient"
    if lacking := [name for name in names if not norm(step.actual[step.only([name])])]:
        message = f"{some(lacking)} gets no gradient, and on one device it does"
        pattern = (
            "the backward pass does not cross from one rank to another, as through a collective that has no autograd"
        )
        if lacking[0] not in step.ranks[0].weights:
            message, pattern = f"no rank computes with {some(lacking)}", "the stages leave out some of the layers"
    elif all(name in factors for name in names if step.only([name]).sum() >= FEWEST_TO_BE_PARALLEL) and factors:
        listed = some(f"{name} x {factors[name]:.3g}" for name in names if name in factors)
        cause, message = "gradient-factor", f"the gradients are unequal multiples of one device's: {listed}"
        pattern = "each stage or shard is scaled by itself, as when it is clipped by its own norm"
    elif _computes_the_same(step) or losses is None:
        pattern = "the ranks' parts of a gradient are not summed on the way back, or are summed where they are whole"
    else:
        message = f"the ranks compute another loss than one device: {losses[0]:.6g}, and not {losses[1]:.6g}"
        pattern = "the forward pass lacks a collective, adds something on every rank, or takes a part for the whole"
    return explanations.finding(step, "fail", cause, message, pattern, expected=step.expected)


def _why_unsure(step: Comparison) -> str:
    if step.joined is None:
        return "the replay on one device gave no gradient to compare with"
    known = {each.known_as for each in weights_of(step.trial.baseline)}
    if step.trial.split.places and (late := [name for name in step.joined.gradient if name not in known]):
        return f"{some(late)} was made after the first step, which is when kvproof places the ranks' tensors"
    if step.has_a_parallel:
        return ""
    if not step.joined_is_fed:
        return "one device could not be given the data that the ranks split"
    if step.is_blurred:
        return "rounding alone moves the gradient too far"
    if _computes_the_same(step):
        return ""
    if step.trial.split.is_guess:
        return (
            "they differ, and the ranks' shards may lie otherwise than kvproof laid them. "
            "Cut them from the weights that one device starts with, which shows where they lie"
        )
    if any(own.drops_out for own in step.ranks):
        return "they differ, and the ranks' dropout masks may lie otherwise than kvproof laid them. Turn dropout off"
    return ""


def judge(step: Comparison, *, usual: bool, noise: float) -> Finding | Pass:
    """As `difference.judge`, to which it leaves a step whose only fault may lie in how the batch is split."""
    trial = step.trial
    scaled = step.factor(step.expected) if step.joined else None
    if trial.split.layout.replicas > 1 and not (scaled and scaled[0] > 1 and step.named_factor(scaled[0])):
        readers = Comparison(trial.readers(last=True), step.index, before_clip=step.before_clip)
        replays = [step.gradient_of(each) for each in pieces.rank_replays(readers)]
        if replays and not step.misfits(step.actual, mean := np.mean(replays, axis=0), noisy=False):
            return difference.judge(readers, usual=usual, noise=noise)
        if replays and not scaled and (by_parts := step.factor(mean)) and step.named_factor(by_parts[0]):
            return explanations.scaled(step, *by_parts, mean)
    if scaled and not step.is_blurred and (step.named_factor(scaled[0]) or not _why_unsure(step)):
        return _scaled(step, *scaled)
    if found := _of_the_loss(step, usual=usual):
        return found
    if reason := _why_unsure(step):
        return unjudged("gradients", reason)
    if not usual and step.error(step.actual, step.expected) < _KINK:
        return skipped("a small difference at a few steps may be rounding that tipped a ReLU or a maximum")
    return _differs(step)
