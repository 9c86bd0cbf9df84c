"""Judges how a split model is clipped, where the script refuses one device and no replay shows the right factor."""

import math

import numpy as np

from kvproof.script import explanations
from kvproof.script.judges.comparison import Comparison, Vector, is_finite, norm
from kvproof.script.judges.finding import Finding, place, some
from kvproof.script.sharding.kinds import weight_kinds

_FEWEST_STEPS = 4
_FITS, _MISFITS = 1e-4, 1e-3  # the spread of the clipped norm over the steps, relative to it


def _before_and_after(step: Comparison) -> tuple[Vector, Vector] | None:
    """Return the gradient around a step's one clip by norm."""
    clipped = [name for name in step.names if any(name in own.before_clip for own in step.ranks)]
    by_norm = any(clip.by_norm for own in step.ranks for clip in own.clips[:1])
    if not (by_norm and clipped) or any(len(own.clips) > 1 for own in step.ranks):
        return None
    if not all(is_finite(own.before_clip | own.gradient) for own in step.ranks):
        return None
    final = Comparison(step.trial, step.index, before_clip=False)
    return step.actual[step.only(clipped)], final.actual[step.only(clipped)]


def _clipping_differs(step: Comparison, message: str, seen: str, due: str, pattern: str) -> Finding:
    where = place(f"step {step.index + 1}", step.sites.get("clip", ""))
    return Finding("fail", "clipping-differs", message, where, seen, due, pattern)


def _miscounted(step: Comparison, names: list[str], squares: Vector) -> Finding | None:
    """`squares` has each step's squared norms after the clip, by weight. The script's own norm is the same in each."""

    def spread(times: Vector) -> float:
        norms = np.sqrt(squares @ times)
        return float(np.ptp(norms) / (norms.mean() or math.nan))

    if not spread(np.ones(len(names))) > _MISFITS:
        return None
    counts = range(2, step.trial.devices + 1)
    for kind in weight_kinds(step.trial, names):
        for times in (*counts, 0, *(1 / count for count in counts)):
            if spread(np.where(np.isin(names, kind), times, 1.0)) < _FITS:
                message = f"the norm that is clipped counts {some(kind)} {times:.3g} x as often as the other weights"
                pattern = "add up the squares of all shards and stages, and those of a weight that ranks share once"
                return _clipping_differs(step, message, "", "each element counted once", pattern)
    return None


def judge(steps: list[Comparison]) -> Finding | None:
    """Clipping scales all the gradients by one factor, which takes the whole model's norm to one limit."""
    rows: list[dict[str, float]] = []
    for step in steps:
        if not (found := _before_and_after(step)):
            continue
        before, after = found
        factor = float(after @ before) / (norm(before) ** 2 or 1.0)
        error = norm(after - factor * before) / (norm(after) or 1.0)
        if error > 4 * step.floor:
            message = "clipping scales the model's parts by different factors"
            seen = f"{error:.2g} (relative) from any one factor"
            return _clipping_differs(step, message, seen, "one factor", explanations.WHOLE_NORM)
        squares = {name: each for own in step.ranks for clip in own.clips for name, each in clip.squares.items()}
        if factor < 1 - _MISFITS and all(own.before_clip.keys() <= squares.keys() for own in step.ranks):
            rows.append({name: factor**2 * float(np.frombuffer(each)[0]) for name, each in squares.items()})
    if len(rows) < _FEWEST_STEPS:
        return None
    names = sorted({name for row in rows for name in row})
    table = np.array([[row.get(name, 0.0) for name in names] for row in rows])
    return _miscounted(next(filter(_before_and_after, steps)), names, table)
