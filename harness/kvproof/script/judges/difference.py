"""Judges a step at which the joined replay disagrees with the ranks, or could not be made.

Each rank's samples are replayed by themselves, which gives two relations. The ranks against the mean of those replays
tests the reduction. That mean against the joined replay tests whether the loss depends on how the batch is split.
"""

import math

import numpy as np

from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.model.passing import Pass
from kvproof.script import explanations
from kvproof.script.judges import means, pieces, replicas, scale
from kvproof.script.judges.comparison import Comparison, Vector
from kvproof.script.judges.finding import Finding, place, skipped, unjudged
from kvproof.script.judges.pieces import Pieces
from kvproof.script.judges.state_history import all_kept

RANK_BY_RANK = Pass({"steps judged rank by rank": 1})
_KINK = 0.05  # a rounding error that tips a ReLU or a maximum can move a gradient this far
_NO_WEIGHT = 1e-3


def _sums_its_loss(step: Comparison) -> bool:
    """Say whether the gradient of the joined batch is the sum of its parts' gradients, all on one device."""
    parts = [step.gradient_of(replay) for replay in pieces.rank_replays(step)]
    if not (parts and step.joined) or len(step.joined.micro_batches) != len(step.ranks[0].micro_batches):
        return False
    return not step.misfits(np.sum(parts, axis=0), step.expected)


def _batch_sizes(step: Comparison) -> list[float]:
    """Return the rows of a rank's first micro-batch, and its samples, which may each have two rows."""
    first = step.trial.ranks[0].steps[0]
    sizes = [first.samples / max(1, first.micro), *(batch.size for batch in first.of(LoaderBatch)[-1:])]
    return [size for size in sizes if size > 1]


def _divides_by_batch_size(step: Comparison) -> bool:
    """Say whether the loss is divided by a multiple of a rank's batch size."""
    micro = max(1, step.trial.ranks[0].steps[0].micro)
    multiples = (each / micro / size for each in means.divisors(step.ranks[0]) for size in _batch_sizes(step))
    return any(each > 0.5 and math.isclose(each, round(each), rel_tol=step.floor) for each in multiples)


def _looks_summed(step: Comparison) -> bool:
    """Say whether a part of the loss comes to a mean for each sample, and is not divided by their number."""
    fewest = min(_batch_sizes(step), default=math.inf)
    return any(min(part.sizes) > 0.99 * fewest for part in means.summands(step.ranks)) and not _divides_by_batch_size(
        step
    )


def _outgrew_its_divisor(step: Comparison, factor: float) -> bool:
    """The joined batch is larger than any that the script has on one device, yet is divided as that one is."""
    trial, joined = step.trial, step.joined
    own = trial.baseline.steps[0] if trial.baseline.steps else trial.ranks[0].steps[0]
    if joined is None or factor > 1 or own.samples >= sum(each.samples for each in trial.at(0)):
        return False
    if joined.micro > step.ranks[0].micro:  # it was cut into more micro-batches than the script ever has
        return own.micro == trial.ranks[0].steps[0].micro
    return _divides_by_batch_size(step) and _sums_its_loss(step)


def _scaled(step: Comparison, factor: float, names: list[str]) -> Finding:
    if step.is_about(factor, 1 / len(step.ranks)) and not _divides_by_batch_size(step) and _sums_its_loss(step):
        return explanations.summed_loss(step, factor, names)
    return explanations.scaled(step, factor, names, step.expected)


def _clips_by_hand(step: Comparison) -> bool:
    """Say whether each rank shrinks its gradient, or a part of it, by a factor of its own that is no count."""
    factors = pieces.rescaling(step)
    close = max(1e-3, step.floor)
    if not factors.size or factors.max() > 1 + close:
        return False
    inverses = 1 / np.maximum(factors[:, np.ptp(factors, axis=0) > close * factors.max(axis=0)], 1e-30)
    return not np.allclose(inverses, inverses.round(), rtol=1e-4, atol=0)


def _is_weighted_mean(step: Comparison, weights: Vector) -> bool:
    """Say whether one device's loss and gradient are one weighted mean of the ranks'.

    The weights of a root of a mean fall short of 1, a logarithm's do not fit the loss, and picking the hardest samples
    can pass a rank over.
    """
    if weights.min() < _NO_WEIGHT or abs(weights.mean() - 1) > min(step.floor, weights.var() / 10):
        return False
    losses = [each.loss or 0.0 for own in step.ranks for each in own.micro_batches]
    joined = sum(each.loss or 0.0 for each in step.joined.micro_batches) if step.joined else 0.0
    return len(losses) == len(weights) and math.isclose(weights @ losses / len(step.ranks), joined, rel_tol=step.floor)


def _unequal_counts(step: Comparison) -> means.Counts | None:
    """With one sample in a micro-batch, only the joined replay tells a mean over tokens from a mean for each sample."""
    several = any(own.samples > own.micro for own in step.ranks)
    counts = means.unequal_counts(step) if several or step.joined_is_faithful else None
    return counts or (means.counts_of_one_device(step) if step.joined_is_faithful and not step.is_blurred else None)


def _without_joined_replay(step: Comparison) -> Finding | Pass:
    """The reduction is a plain mean. That is right only if every element of the loss weighs the same."""
    if means.has_sample_weights(step):
        return explanations.weighted_loss(step)
    if step.joined_is_faithful and means.takes_pairs(step):
        return explanations.coupled_loss(step)
    if means.weighs_elements_alike(step):
        return explanations.looks_summed(step) if _looks_summed(step) else RANK_BY_RANK
    if len({own.samples for own in step.ranks}) > 1:
        return skipped("the ranks' batches are of unequal size, and could not be joined")
    reason = "the reduction is a plain mean, but the ranks' batches could not be joined, so a mean of means"
    return unjudged("gradients", f"{reason} in the loss at {explanations.line_of_loss(step)} is not ruled out")


def _split_matters(step: Comparison, replayed: Pieces, *, usual: bool) -> Finding | Pass:
    """The ranks averaged their gradients rightly, yet one device gets another, or none."""
    if _clips_by_hand(step):
        return explanations.clipped_by_hand(step)
    if counts := _unequal_counts(step):
        weighted = replayed.weighted_by(counts.table)
        if step.joined_is_exact:
            return explanations.mean_of_means(step, counts, usual=usual)
        # In 16 bits, weights that the script puts right after the backward pass can look like none.
        if not step.precision.endswith("16") or (weighted is not None and step.misfits(step.actual, weighted)):
            return explanations.mean_of_means(step, counts, usual=usual, expected=weighted)
    if step.joined_is_faithful and not (usual or step.error(step.actual, step.expected) > _KINK):
        return RANK_BY_RANK
    if not step.joined_is_exact:
        return _without_joined_replay(step)
    if means.has_sample_weights(step):
        return explanations.weighted_loss(step)
    weights = None if step.precision.endswith("16") else replayed.weights_in(step.expected, step)
    if weights is not None and (counts := means.counts_in(step, weights)):
        return explanations.mean_of_means(step, counts, usual=usual)
    if weights is not None and _is_weighted_mean(step, weights):
        return explanations.weighted_loss(step)
    return explanations.coupled_loss(step)


def _from_the_ranks_alone(step: Comparison, *, usual: bool) -> Finding | Pass | None:
    """No replay settles it, so go by the gradients that the ranks computed before the reduction."""
    if scale.weighs_as_one_device(step) and means.weighs_elements_alike(step):
        return RANK_BY_RANK
    if step.ranks[0].mixes_ranks or step.precision.endswith("16"):
        return None
    if pieces.reduction_factor(step) is not None:
        counts = _unequal_counts(step)
    else:  # each rank may divide its gradient after the backward pass
        weights = pieces.computed(step).weights_in(step.actual, step)
        counts = None if weights is None else means.counts_in(step, 1 / weights / np.mean(1 / weights))
    return explanations.mean_of_means(step, counts, usual=usual) if counts else None


def _reweighted(step: Comparison, replayed: Pieces, expected: Vector, *, confirmed: bool) -> Finding | None:
    weights = replayed.weights_in(step.actual, step)
    # Unequal weights that average 1 may be the counts of tokens, which only the joined replay can confirm.
    if weights is None or not (confirmed or weights.min() < 0.01 or abs(weights.mean() - 1) > 0.05):
        return None
    micro_batches = len(weights) // len(step.ranks)
    if weights.min() < 0.01:
        cause = "missing-reduction"
    elif micro_batches > 1 and weights[0] > 1.2 * weights[micro_batches - 1] and weights.max() > 1.5:
        cause = "doubled-reduction"
    else:
        cause = "wrong-weighting"
    return explanations.reweighted(step, cause, dict(zip(replayed.labels, weights, strict=True)), expected)


def _in_the_loss(step: Comparison, *, replayed: bool, usual: bool) -> Finding | None:
    """The rank replays are missing, or are no guide since the ranks share a count. Their own gradients still are."""
    if step.ranks[0].mixes_ranks or (
        replayed and not any(part.has_unequal_counts for part in means.summands(step.ranks))
    ):
        return None
    if pieces.reduction_factor(step) is not None and (counts := means.unequal_counts(step)):
        return explanations.mean_of_means(step, counts, usual=usual)
    if not step.trial.mirrored and scale.weighs_as_one_device(step):
        return explanations.weighted_loss(step) if means.has_sample_weights(step) else explanations.coupled_loss(step)
    return None


def _unexplained(step: Comparison, *, replayed: bool, usual: bool, noise: float) -> Finding:
    """The joined replay was faithful, and differs."""
    error = step.error(step.actual, step.expected)
    if not usual and error < _KINK:
        return skipped("a small difference at a few steps may be rounding that tipped a ReLU or a maximum")
    if step.is_blurred or (step.precision.endswith("16") and error < 2 * noise):
        return unjudged("gradients", f"one rounding error in the weights moves the gradient by up to {noise:.0%}")
    return _in_the_loss(step, replayed=replayed, usual=usual) or explanations.differs(step)


def _other_buffers(step: Comparison) -> Finding | None:
    """Replays get rank 0's buffers. If they repeat its forward pass and not another rank's, that one's matter."""
    apart = replicas.split(0, [own.buffers for own in step.trial.at(0)])
    if not apart or step.index or step.trial.mirrored or step.trial.split.computes_apart or step.ranks[0].mixes_ranks:
        return None
    held = (kept for kept in all_kept(step.trial, step.trial.together) if kept.first.kind == "buffer")
    if any(not kept.is_constant and kept.name.endswith(tuple(apart.names)) for kept in held):
        return None  # a rank may carry state of its own, such as a sampler's chains
    replays = pieces.rank_replays(step)
    if not replays or not step.follows_forward(replays[0]) or step.follows_forward(replays[apart.rank]):
        return None
    message = f"rank {apart.rank} starts with other buffers than rank 0, and computes another output than one device"
    pattern = "broadcast the buffers too, or compute them on each rank: a state dict has only the persistent ones"
    where = place("step 1", apart.names[0])
    return Finding("fail", "start-apart", message, where, apart.seen, "equal on all ranks", pattern)


def judge(step: Comparison, *, usual: bool, noise: float) -> Finding | Pass:
    """`usual` says that the joined replay disagrees at most steps. May raise `NeedsRankReplays`.

    `noise` is the largest spread of any step. Under autocast, a step's own can miss it: the cast hides most of it.
    """
    if step.trial.mirrored and step.ranks[0].mixes_ranks:
        return unjudged("gradients", explanations.mixes_ranks(step))
    substituted = step.joined_has_stand_ins
    scaled = step.factor(step.expected) if step.joined else None
    outgrown = scaled is not None and _outgrew_its_divisor(step, scaled[0])
    scaled = None if outgrown else scaled
    named = scaled if scaled and step.named_factor(scaled[0]) else None
    # A replay that was handed the ranks' data may still divide by a count of its own, which its weights then show.
    joined = [step.joined] if named and substituted and step.joined and not step.trial.mirrored else []
    miscounts = joined and not means.weighs_as_the_baseline(step, joined)
    if miscounts and scale.weighs_as_one_device(step) and means.weighs_elements_alike(step):
        return RANK_BY_RANK
    if named and (named[0] > 1 or not substituted):
        return _scaled(step, *named)
    replayed = pieces.replayed(step)
    if replayed and not step.misfits(step.actual, replayed.mean, noisy=False):
        if named and _sums_its_loss(step):
            return _scaled(step, *named)
        return _without_joined_replay(step) if outgrown else _split_matters(step, replayed, usual=usual)
    by_parts = step.factor(replayed.mean) if replayed else None
    if replayed and by_parts and step.named_factor(by_parts[0]) and not (scaled and not substituted):
        return explanations.scaled(step, *by_parts, replayed.mean)
    if (outgrown or not step.joined_is_exact) and (found := _from_the_ranks_alone(step, usual=usual)):
        return found
    telling = not step.is_blurred and len(step.expected) > pieces.LEAST_FREEDOM and (replayed or not substituted)
    if scaled and (named or telling):
        return _scaled(step, *scaled)
    faithful = step.joined_is_faithful and not outgrown
    if any(rank.happened("comm-hook") for rank in step.trial.ranks) and (faithful or replayed):
        return explanations.compressed(step)
    confirmed = faithful and not step.is_blurred
    if replayed and (
        found := _reweighted(step, replayed, step.expected if faithful else replayed.mean, confirmed=confirmed)
    ):
        return found
    if not faithful or (substituted and not step.ranks[0].mixes_ranks):
        return _other_buffers(step) or unjudged("gradients", explanations.not_repeated(step))
    return _unexplained(step, replayed=bool(replayed), usual=usual, noise=noise)
