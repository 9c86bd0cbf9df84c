"""The gradients of the single micro-batches, of which the ranks' gradient and one device's should both be made."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from kvproof.script.judges.comparison import Comparison, Vector, norm, step_of
from kvproof.script.judges.finding import NeedsRankReplays
from kvproof.script.step import Step

LEAST_FREEDOM = 4  # numbers to spare, without which any gradient is some weighting of the pieces


@dataclass(frozen=True)
class Pieces:
    """Each is scaled so that their plain sum is the mean."""

    labels: list[str]
    vectors: Vector  # one row each

    @property
    def mean(self) -> Vector:
        return np.asarray(self.vectors.sum(axis=0))

    def weighted_by(self, counts: Vector) -> Vector | None:
        """Return the gradient of the mean over all ranks' counts, which are by rank and then by micro-batch."""
        if len(self.labels) != counts.size or not counts.sum(axis=0).all():
            return None
        return np.asarray((counts / counts.mean(axis=0)).ravel() @ self.vectors)

    def weights_in(self, gradient: Vector, step: Comparison) -> Vector | None:
        """Return the weights that make the gradient out of the pieces, if any do, and far better than equal ones."""
        if len(gradient) < len(self.labels) + LEAST_FREEDOM:
            return None
        weights = np.linalg.lstsq(self.vectors.T, gradient, rcond=None)[0]
        fitted = weights @ self.vectors
        clear = norm(gradient - fitted) < 0.25 * norm(gradient - self.mean)
        return np.asarray(weights, dtype=np.float64) if clear and not step.misfits(gradient, fitted) else None


def rank_replays(step: Comparison) -> list[Step]:
    """Return each rank's replay of this step, or none if one is missing. May raise `NeedsRankReplays`."""
    if not step.trial.rank_replays:
        raise NeedsRankReplays
    found = [replay for trace in step.trial.rank_replays if (replay := step_of(trace, step.index))]
    whole = len(found) == len(step.ranks) and all(each.optimizer == step.ranks[0].optimizer for each in found)
    return found if whole else []


def _loss_has_own_data(step: Comparison, replays: list[Step]) -> bool:
    """A replay that was handed the ranks' inputs may still count its own. Its loss is then no multiple of theirs."""
    pairs = (
        pair
        for replay, own in zip(replays, step.ranks, strict=True)
        for pair in zip(replay.micro_batches, own.micro_batches, strict=False)
    )
    ratios = [replayed.loss / own.loss for replayed, own in pairs if replayed.loss and own.loss]
    substituted = any(replay.substituted for replay in replays)
    return substituted and bool(ratios) and not math.isclose(min(ratios), max(ratios), rel_tol=step.floor)


def replayed(step: Comparison) -> Pieces | None:
    """Return what one device gets from each rank's samples, or None where it could not repeat their passes."""
    replays = rank_replays(step)
    if not replays or _loss_has_own_data(step, replays):
        return None
    labels, vectors, scales = [], [], []
    for rank, (replay, own) in enumerate(zip(replays, step.ranks, strict=True)):
        if replay.micro < own.micro or not step.follows_forward(replay):
            return None
        whole = step.gradient_of(replay) / len(step.ranks)
        parts = [step.vector(each.gradient) for each in replay.micro_batches if each.gradient]
        total = np.sum(parts, axis=0) if parts else whole
        scale = float(whole @ total) / (norm(total) ** 2 or 1.0)  # a loss scaler, or a division after the last pass
        if len(parts) == replay.micro > 1 and own.micro and not step.misfits(total * scale, whole):
            # On one device the script may accumulate over more micro-batches. The first ones are the rank's.
            vectors += [part * scale * replay.micro / own.micro for part in parts[: own.micro]]
            labels += [f"rank {rank} micro-batch {number + 1}" for number in range(own.micro)]
        elif replay.micro == own.micro:
            vectors.append(whole)
            labels.append(f"rank {rank}")
        else:
            return None
        scales.append(scale * len(step.ranks))
    found = Pieces(labels, np.array(vectors))
    rescaled = any(replay.substituted for replay in replays) and np.ptp(scales) > step.floor * max(scales)
    if rescaled and step.misfits(step.actual, found.mean):  # it may have divided by a count of its own data
        return None
    return found if np.isfinite(vectors).all() else None


def rescaling(step: Comparison) -> Vector:
    """Return what each rank's replay multiplied its gradient by after its backward passes, for each large parameter."""
    pairs = [(_kept(step, replay), step.gradient_of(replay)) for replay in rank_replays(step)]
    masks = [step.only([name]) for name in step.names]
    masks = [mask for mask in masks if all(norm(added[mask]) > 0.01 * norm(added) for added, _ in pairs)]
    return np.array([[final[mask] @ added[mask] / norm(added[mask]) ** 2 for mask in masks] for added, final in pairs])


def _kept(step: Comparison, own: Step) -> Vector:
    """Leave out the passes that a script throws away, such as the first of a sharpness-aware step."""
    last = _added(step, replace(own, micro_batches=own.micro_batches[-1:]))
    return _added(step, own) if step.misfits(step.gradient_of(own), last) else last


def _added(step: Comparison, own: Step) -> Vector:
    """Return the sum of what a process's backward passes added to the gradient."""
    parts = [step.vector(each.gradient) for each in own.micro_batches]
    kept = [part for part in parts if np.isfinite(part).all()]  # a loss scaler has thrown the others away
    return np.asarray(sum(kept, start=step.vector({})) / own.loss_scale)


def computed(step: Comparison) -> Pieces:
    """Return the gradient that each rank computed, before the reduction.

    This needs no replay, but the ranks measure it only in the run that has their replays.
    """
    if not step.trial.rank_replays:
        raise NeedsRankReplays
    vectors = [_added(step, own) / len(step.ranks) for own in step.ranks]
    return Pieces([f"rank {rank}" for rank in range(len(vectors))], np.array(vectors))


def reduction_factor(step: Comparison) -> float | None:
    """Return the ranks' gradient over the mean of their own before the reduction, if it is a multiple of that."""
    found = step.factor(computed(step).mean)
    return found[0] if found and found[1] == step.names else None
