"""Names the cause of a gradient that is unlike the one-device gradient.

A whole-number factor shows by itself. For the rest, each rank's samples are replayed alone, which gives the pieces
that both gradients should be made of; how each one weighs those pieces tells a wrong reduction from a wrong mean.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvproof.model.passing import Pass
from kvproof.script.judges.comparison import Comparison, Vector, divisor_tables, norm, step_of
from kvproof.script.judges.finding import Finding, NeedsRankReplays, place, skipped, some, unjudged

RANK_BY_RANK = Pass({"steps judged rank by rank": 1})
_KINK = 0.05  # a rounding error that tips a ReLU or a maximum can move a gradient this far
_NO_WEIGHT = 1e-3
_LEAST_FREEDOM = 4  # numbers to spare, without which any gradient is some weighting of the pieces


@dataclass(frozen=True)
class Pieces:
    """The gradient of each micro-batch of each rank, scaled so that their plain sum is the mean."""

    labels: list[str]
    vectors: Vector  # one row each
    scales: list[float]  # what each rank did to its gradient between its backward passes and its step

    @property
    def mean(self) -> Vector:
        return np.asarray(self.vectors.sum(axis=0))


def pieces_of(step: Comparison) -> Pieces | None:
    """Return None where the ranks' own passes could not be made again. May raise `NeedsRankReplays`."""
    if not step.trial.rank_replays:
        raise NeedsRankReplays
    labels, vectors, scales, loss_ratios = [], [], [], []
    for rank, (trace, own) in enumerate(zip(step.trial.rank_replays, step.ranks, strict=True)):
        solo = step_of(trace, step.index)
        if solo is None or solo.optimizer != own.optimizer or solo.micro < own.micro or not step.follows_forward(solo):
            return None
        whole = step.gradient_of(solo) / len(step.ranks)
        parts = [step.vector(each.after) - step.vector(each.before) for each in solo.increments]
        total = np.sum(parts, axis=0) if parts else whole
        scale = float(whole @ total) / (norm(total) ** 2 or 1.0)  # a loss scaler, or a division after the last pass
        if len(parts) > 1 and not step.misfits(total * scale, whole):
            # Alone, the script may accumulate over more passes than the rank made. The first ones are the rank's.
            vectors += [part * scale * solo.micro / own.micro for part in parts[: own.micro]]
            labels += [f"rank {rank} pass {number + 1}" for number in range(own.micro)]
        elif solo.micro == own.micro:
            vectors.append(whole)
            labels.append(f"rank {rank}")
        else:
            return None
        scales.append(scale * len(step.ranks))
        loss_ratios += [solo.losses[0] / own.losses[0]] if solo.losses and solo.losses[0] and own.losses[0] else []
    forced = step.joint is not None and step.joint.forced
    if forced and loss_ratios and not math.isclose(min(loss_ratios), max(loss_ratios), rel_tol=step.floor):
        return None  # something of the replay's own data has reached its loss
    return Pieces(labels, np.array(vectors), scales) if np.isfinite(vectors).all() else None


def _weights(step: Comparison, pieces: Pieces, gradient: Vector) -> Vector | None:
    """Return the weights that make the gradient out of the pieces, if any do, and far better than equal ones."""
    if len(gradient) < len(pieces.labels) + _LEAST_FREEDOM:
        return None
    weights = np.linalg.lstsq(pieces.vectors.T, gradient, rcond=None)[0]
    fitted = weights @ pieces.vectors
    clear = norm(gradient - fitted) < 0.25 * norm(gradient - pieces.mean)
    return np.asarray(weights, dtype=np.float64) if clear and not step.misfits(gradient, fitted) else None


def finding(
    step: Comparison,
    verdict: Literal["fail", "warn"],
    cause: str,
    message: str,
    pattern: str,
    *sites: str,
    due: Vector | None = None,
) -> Finding:
    """Describe a step's difference. `sites` are the kinds of line that may be at fault, the likeliest first."""
    due = step.due if due is None else due
    site = next((step.sites[kind] for kind in (*sites, "backward") if step.sites.get(kind)), "")
    names = step.misfits(step.seen, due)
    moment = f"step {step.index + 1}" + " before clipping" * step.before_clip
    seen = f"norm {norm(step.seen):.4g}, relative error {step.error(step.seen, due):.2g}"
    seen += f"; {len(names)} of {len(step.names)} parameters differ" * bool(names)
    owed = f"norm {norm(due):.4g}, within {step.tolerance:.2g} ({step.precision}, measured spread {step.spread:.2g})"
    return Finding(verdict, cause, message, place(moment, *names[:1], site), seen, owed, pattern)


def _factor(step: Comparison, due: Vector) -> tuple[float, list[str]] | None:
    """Return the one factor between the gradients, with the parameters that have it, if the others are right."""
    names = step.misfits(step.seen, due)
    for chosen in (step.names, names):
        mask = step.only(chosen)
        if norm(due[mask]) and norm(step.seen[mask]):
            factor = float(step.seen[mask] @ due[mask]) / norm(due[mask]) ** 2
            if not step.misfits(step.seen, np.where(mask, factor * due, due)):
                return factor, chosen
    return None


def _named_factor(step: Comparison, factor: float) -> str:
    devices, passes = len(step.ranks), step.ranks[0].micro
    sizes = {
        devices: "the device count",
        devices**2: "the device count squared",
        devices * passes: "the devices times the accumulated passes",
        passes: "the accumulated passes",
    } | {devices: "the device count"}
    for size, name in sizes.items():
        if size > 1 and step.is_about(factor, size):
            return f"{size} x due, {name}"
        if size > 1 and step.is_about(factor, 1 / size):
            return f"1/{size} of due, {name}"
    return ""


def _sums_its_loss(step: Comparison) -> bool:
    """Say whether the gradient of the joined batch is the sum of its parts' gradients, all on one device."""
    if not step.trial.rank_replays:
        raise NeedsRankReplays
    parts = [step.gradient_of(solo) for trace in step.trial.rank_replays if (solo := step_of(trace, step.index))]
    comparable = step.joint is not None and step.joint.micro == step.ranks[0].micro and len(parts) == len(step.ranks)
    return comparable and not step.misfits(np.sum(parts, axis=0), step.due)


def _divides_by_batch_size(step: Comparison) -> bool:
    """Say whether the loss is divided by a multiple of the samples in a rank's first micro-batch."""
    first = step.trial.ranks[0].steps[0]
    rows = first.samples / max(1, first.micro)
    return step.joint is not None and rows > 1 and step.joint.divisor % rows == 0


def _outgrew_its_divisor(step: Comparison) -> bool:
    """The joined batch is larger than any that the script has on one device, yet is divided by that one's size."""
    trial = step.trial
    enlarged = trial.baseline.steps[0].samples < sum(own.samples for own in trial.at(0))
    return enlarged and _divides_by_batch_size(step) and _sums_its_loss(step)


def _scaled(step: Comparison, factor: float, names: list[str], due: Vector) -> Finding:
    size = _named_factor(step, factor) or f"{factor:.4g} x due"
    message = f"the gradient{'' if names == step.names else ' of ' + some(names)} is {size}"
    sites = step.sites
    averaged = factor < 1 and step.is_about(factor, 1 / len(step.ranks))
    if averaged and due is step.due and not _divides_by_batch_size(step) and _sums_its_loss(step):
        pattern = "the loss is a sum over samples, and the ranks' sums are averaged: scale it by the world size"
        return finding(step, "warn", "summed-loss", message, pattern, "loss")
    cause, lines = "gradient-factor", ["manual reduction", "reduction"]
    if factor > 1 and "reduction" in sites and "manual reduction" in sites:
        cause, pattern = "doubled-reduction", "backward() has reduced it already, and the script reduces it again"
    elif factor > 1 and "manual reduction" in sites:
        pattern = "the ranks' gradients are summed, and never divided by the world size"
    elif factor > 1 and step.ranks[0].library == "transformers":
        pattern = (
            "Trainer multiplies the loss by the world size, and expects the model to have divided it by "
            "num_items_in_batch. If the model does not, set trainer.model_accepts_loss_kwargs = False"
        )
    elif factor > 1:
        pattern = "the loss is scaled up for a sum over the ranks, or a hook sums them, where a mean is due"
    elif "gather" in sites:
        pattern, lines = "all_gather passes no gradient back to the other ranks, yet theirs are averaged", ["gather"]
    elif step.joint and step.joint.micro != step.ranks[0].micro:
        pattern = "the number of accumulated passes follows the world size, and the loss's divisor does not"
    else:
        pattern = "it is divided by the world size twice: once by the reduction's mean, and once by the script"
    return finding(step, "fail", cause, message, pattern, *lines, due=due)


def mean_of_means(step: Comparison, *, usual: bool = True, due: Vector | None = None) -> Finding:
    """`usual` says that most steps have it, and not just the short last batch of an epoch."""
    if step.ranks[0].class_weights:
        message = "each rank divides its loss by the class weights in its own batch, and one device by all of them"
        pattern = "all-reduce the weights' sum to match"
        return finding(step, "warn", "class-weighted-loss", message, pattern, "loss", due=due)
    counts, unit = [sum(own.counted) for own in step.ranks], "targets"
    if len(set(counts)) == 1 and (sums := step.denominators) is not None:
        if not np.allclose(sums, sums.round(), rtol=1e-6, atol=1e-3):
            message = "each rank divides its loss by a sum of weights over its own batch, and one device by their total"
            return finding(
                step, "warn", "class-weighted-loss", message, "all-reduce that sum to match", "loss", due=due
            )
        counts, unit = [round(total) for total in sums.sum(axis=1)], "elements"
    rows = [own.samples for own in step.ranks]
    if len(set(counts)) == 1 or counts == rows:
        counts, unit = rows, "samples"
    amounts = f"{', '.join(map(str, counts))} {unit}" if len(set(counts)) > 1 else "unequal counts"
    message = f"the gradient is a mean of the ranks' means, which are over {amounts}"
    pattern = "sum the loss, divide by the count over all ranks, and multiply by the world size"
    harmless = not usual and len(set(rows)) > 1
    return finding(step, "warn" if harmless else "fail", "mean-of-means", message, pattern, "loss", due=due)


def _clips_by_hand(pieces: Pieces) -> bool:
    """Say whether each rank shrinks its gradient by a factor of its own, and not by a count."""
    inverses = 1 / np.maximum(pieces.scales, 1e-30)
    counts = np.allclose(inverses, inverses.round(), rtol=1e-4, atol=0)
    return bool(inverses.min() > 0.999 and inverses.max() > 1.001 * inverses.min() and not counts)


def _could_be_counts(step: Comparison, pieces: Pieces, weights: Vector) -> bool:
    """Shares of a count average 1, and give some weight to each piece that has a gradient.

    Those of a root of a mean fall short of 1 by half their variance, and picking the hardest samples can pass one over.
    """
    passed_over = (np.abs(weights) < _NO_WEIGHT) & pieces.vectors.any(axis=1)
    slack = step.tolerance + min(0.01, 0.1 * float(weights.var()))
    shares = weights.min() > -step.tolerance and abs(weights.mean() - 1) < slack
    return bool(shares and not passed_over.any())


def _counts_differ(step: Comparison) -> bool:
    """Say whether the ranks were seen to take a mean over unequal counts or weights."""
    first = step.ranks[0]
    if first.class_weights or step.denominators is not None:
        return True
    if first.counted:
        return any(own.counted != first.counted for own in step.ranks)
    # The model's rows need not be what the loss is a mean over: they may be the nodes of graphs.
    return not (first.loss_unread or first.curved or any(first.divisors)) and any(
        own.samples != first.samples for own in step.ranks
    )


def weighted_by_counts(step: Comparison, pieces: Pieces) -> Vector | None:
    """Return the gradient of the mean over all ranks' counts, where those are known and unequal."""
    table = step.unequal_counts
    if table is None or len(pieces.labels) != table.size or not table.sum(axis=0).all():
        return None
    return np.asarray((table / table.mean(axis=0)).ravel() @ pieces.vectors)


def _ignores_its_counts(step: Comparison, pieces: Pieces) -> bool:
    """Say whether the pieces show a mean of means by themselves. In 16 bits, a right weighting can look like none."""
    weighted = None if step.precision.endswith("16") else weighted_by_counts(step, pieces)
    if weighted is None or not step.misfits(step.seen, weighted, noisy=False):
        return False
    # A mean may be taken only to be logged, or be multiplied by its count again.
    unequal = [table for table in divisor_tables(step.ranks) if np.ptp(table, axis=0).any()]
    return bool(unequal) and all(table.tolist() == [own.counted for own in step.ranks] for table in unequal)


def _counts_are_equal(step: Comparison) -> bool:
    """Say whether every backward pass was seen to divide by a count, and each such count is the same on all ranks."""
    shape = list(map(len, step.ranks[0].divisors))
    if not shape or any(list(map(len, own.divisors)) != shape for own in step.ranks):
        return False
    for passes in zip(*(own.divisors for own in step.ranks), strict=True):
        table = np.array(passes, dtype=np.float64)
        counts = table[:, np.isclose(table, table.round(), rtol=1e-6, atol=0).all(axis=0)].round()
        if not (counts > 1).any() or (counts != counts[0]).any():
            return False
    return True


def _without_joined_replay(step: Comparison) -> Finding | Pass:
    """The ranks' own replays show that the reduction is a plain mean. That is right only for equal counts."""
    if _counts_are_equal(step):
        return RANK_BY_RANK
    if len({own.samples for own in step.ranks}) > 1:
        return skipped("the ranks' batches are of unequal size, and could not be joined")
    reason = (
        "the reduction is a plain mean, but the ranks' batches could not be joined, so a mean of means is not ruled out"
    )
    return unjudged("gradients", reason)


def _split_matters(step: Comparison, pieces: Pieces, *, usual: bool) -> Finding | Pass:
    """The ranks averaged their gradients rightly, yet one device gets another."""
    if (step.is_blurred or not step.joint_is_faithful) and _ignores_its_counts(step, pieces):
        return mean_of_means(step, usual=usual, due=weighted_by_counts(step, pieces))
    if step.joint is None or step.joint.micro != step.joint.micro_due:
        return _without_joined_replay(step)
    if _clips_by_hand(pieces):
        pattern = "each rank rescales its own gradient before the reduction: clip once, after it"
        return finding(step, "fail", "partial-clipping", "a partial gradient is clipped", pattern, "manual reduction")
    counts_differ = _counts_differ(step)
    if not counts_differ and any(own.loss_unread for own in step.ranks):
        reason = "the loss depends on the split, and only its autograd graph, which could not be read, shows why"
        return unjudged("gradients", reason)
    # A root or a logarithm of a mean weighs the ranks unequally too. In 16 bits, so can any loss at a step or two.
    may_hide_counts = not step.ranks[0].curved and (usual or not step.precision.endswith("16"))
    weights = _weights(step, pieces, step.due)
    if (counts_differ or may_hide_counts) and weights is not None and _could_be_counts(step, pieces, weights):
        return mean_of_means(step, usual=usual)
    if not step.joint_is_faithful:
        return _without_joined_replay(step)
    if not (usual or step.error(step.seen, step.due) > _KINK):
        return RANK_BY_RANK
    if step.is_blurred:
        return _without_joined_replay(step)
    # The weights cannot be fitted where the loss has other terms too, or the model has few parameters.
    if counts_differ:
        return mean_of_means(step, usual=usual)
    if step.joint.forced:  # what differs may be data that could not be joined
        return _without_joined_replay(step)
    message = "the loss is not a mean over samples, so it depends on how the batch is split; the reduction is right"
    pattern = "as with negatives or statistics taken from each rank's own batch"
    return finding(step, "warn", "batch-coupled-loss", message, pattern, "loss")


def _reweighted(step: Comparison, pieces: Pieces, weights: Vector, due: Vector) -> Finding:
    listed = some((f"{label} x {abs(round(w, 2)):g}" for label, w in zip(pieces.labels, weights, strict=True)), 8)
    passes = len(weights) // len(step.ranks)
    if weights.min() < 0.01:
        cause, message = "missing-reduction", "the samples of some ranks or passes never reach the gradient"
    elif passes > 1 and weights[0] > 1.2 * weights[passes - 1] and weights.max() > 1.5:
        cause, message = "doubled-reduction", "what has been accumulated is reduced more than once"
    else:
        cause, message = "wrong-weighting", "the ranks or passes are weighed unlike on one device"
    return finding(
        step, "fail", cause, message, f"against a plain mean: {listed}", "manual reduction", "reduction", due=due
    )


def explain(step: Comparison, *, usual: bool, noise: float) -> Finding | Pass:
    """Judge a step at which the joined replay disagrees or is missing. `usual` says that this is so at most steps.

    `noise` is the largest spread of any step. Under autocast, a step's own can miss it: the cast hides most nudges.
    """
    if step.joint and step.joint.forced and step.ranks[0].shared_a_count and not step.joint.shared_a_count:
        reason = "the ranks sum a count of their samples, which one device does not take from the same data"
        return unjudged("gradients", reason)
    scaled = _factor(step, step.due) if step.joint else None
    outgrown = scaled is not None and scaled[0] <= 1 and _outgrew_its_divisor(step)
    scaled = None if outgrown else scaled
    if scaled and _named_factor(step, scaled[0]):
        return _scaled(step, *scaled, step.due)
    pieces = pieces_of(step)
    if pieces and not step.misfits(step.seen, pieces.mean, noisy=False):
        return RANK_BY_RANK if outgrown else _split_matters(step, pieces, usual=usual)
    faithful = step.joint_is_faithful and not outgrown
    if (
        scaled
        and not step.is_blurred
        and len(step.due) > _LEAST_FREEDOM
        and (pieces or not (step.joint and step.joint.forced))
    ):
        return _scaled(step, *scaled, step.due)
    if any(rank.happened("comm-hook") for rank in step.trial.ranks) and (faithful or pieces):
        message = "a communication hook changes the gradient"
        return finding(step, "warn", "compressed-gradient", message, "compression does so by design")
    if pieces:
        due = step.due if faithful else pieces.mean
        if (by_parts := _factor(step, pieces.mean)) and _named_factor(step, by_parts[0]):
            return _scaled(step, *by_parts, pieces.mean)
        weights = _weights(step, pieces, step.seen)
        # Unequal weights that average 1 may be the counts of tokens, which only the joined replay can confirm.
        confirmed = faithful and not step.is_blurred
        if weights is not None and (confirmed or weights.min() < 0.01 or abs(weights.mean() - 1) > 0.05):
            return _reweighted(step, pieces, weights, due)
    if not faithful or (step.joint and step.joint.forced and "gather" not in step.sites):
        too_large = any(own.overflowed for own in step.ranks)
        reason = "a step's data is too large to record" if too_large else "one device could not repeat the forward pass"
        return unjudged("gradients", reason)
    if not usual and step.error(step.seen, step.due) < _KINK:
        return skipped("a small difference at a few steps may be rounding that tipped a ReLU or a maximum")
    if step.is_blurred or (step.precision.endswith("16") and step.error(step.seen, step.due) < 2 * noise):
        return unjudged("gradients", f"one rounding error in the weights moves the gradient by up to {noise:.0%}")
    pattern = "all_gather passes no gradient back to the other ranks" if "gather" in step.sites else ""
    message = "the gradient is unlike the one-device gradient"
    return finding(step, "fail", "gradient-differs", message, pattern, "gather", "manual reduction")
