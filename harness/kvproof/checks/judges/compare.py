"""Compares an array with what is due, and reads the pattern of a mismatch."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvproof.model.errors import Inconclusive
from kvproof.oracle.error_bounds import Ball, Floats
from kvproof.oracle.expected import Due

_POWER = 4  # the bound must be this many times smaller than the effect of one replica
_SHOWN = 4
_CLOSE = 1e-3  # relative. It decides only the words of a diagnosis, never a verdict.


@dataclass(frozen=True)
class Mismatch:
    element: int  # the first that is wrong, in flat order
    extent: str
    seen: str
    due: str


def _wrong(seen: Any, mid: Any, radius: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return ~(np.abs(seen - mid) <= radius)  # written so that NaN is wrong


def show(values: Any, first: int = 0, *, digits: int = 9) -> str:
    flat = np.ravel(values)
    text = ", ".join(f"{value:.{digits}g}" for value in flat[first : first + _SHOWN].tolist())
    before, after = "..., " if first else "", ", ..." if first + _SHOWN < flat.size else ""
    return text if flat.size == 1 else f"[{before}{text}{after}]"


def mismatch(seen: Any, due: Ball) -> Mismatch | None:
    seen = np.asarray(seen)
    if seen.shape != np.shape(due.mid):
        if seen.size == due.mid.size == 0:
            return None
        return Mismatch(0, "the shape is wrong", f"shape {seen.shape}", f"shape {np.shape(due.mid)}")
    wrong = _wrong(seen, due.mid, due.radius) if due.unit is None else seen != due.mid
    if not wrong.any():
        return None
    first, count = int(np.argmax(wrong)), int(np.count_nonzero(wrong))
    extent = "it is wrong" if seen.size == 1 else f"{count} of {seen.size} elements are wrong, from element {first}"
    radius = float(np.broadcast_to(due.radius, seen.shape).flat[first])
    bound = "exactly" if due.unit is not None else f"within {radius:.2g}"
    digits = 17 if show(seen.flat[first]) == show(due.mid.flat[first]) else 9
    return Mismatch(first, extent, show(seen, first, digits=digits), f"{show(due.mid, first, digits=digits)} {bound}")


def require_power(radius: Any, effect: float | None, about: str) -> None:
    """Raise `Inconclusive` if agreement within this bound would prove nothing."""
    bound = float(np.max(radius, initial=0))
    if not np.isfinite(bound) or (effect and bound * _POWER > effect):
        raise Inconclusive(
            f"the rounding bound for {about}, {bound:.2g}, is too wide to tell right from wrong: "
            f"one replica's whole part is {effect or 0:.2g}"
        )


def by_size(sizes: Mapping[str, int]) -> dict[int, str]:
    """Name each number above 1. Where several names fit one number, the evidence cannot choose between them."""
    return {size: " or ".join(name for name in sizes if sizes[name] == size) for size in sizes.values() if size > 1}


def world_sizes(ranks: int, devices: int, workers: int) -> dict[str, int]:
    """Name the numbers by which a result tends to be wrong."""
    replicas = ranks * devices
    sizes = {"the device count": replicas // workers, "the worker count": workers}
    return sizes if replicas in sizes.values() else sizes | {"the replica count": replicas}


def factor(seen: Any, due: Any, sizes: Mapping[str, int], *, slack: Any = 0.0) -> str:
    """Say "4 x due, the device count" if one factor explains every element. `sizes` names numbers to look for."""
    seen, due = np.asarray(seen, dtype=np.float64), np.asarray(due)
    if seen.shape != due.shape or not np.any(due) or not np.isfinite(seen).all():
        return ""
    ratio = float((seen * due).sum() / (due * due).sum())
    if ratio == 0 or abs(ratio - 1) < _CLOSE:
        return ""
    if _wrong(seen, ratio * due, 1e-4 * np.abs(seen) + (1 + abs(ratio)) * slack).any():
        return ""
    for size, names in by_size(sizes).items():
        if abs(ratio / size - 1) < _CLOSE:
            return f"{size} x due, {names}"
        if abs(ratio * size - 1) < _CLOSE:
            return f"1/{size} of due, {names}"
    return f"{ratio:.4g} x due" if seen.size > 1 else ""


def not_finite(seen: Any) -> str:
    return "it is not a number" if np.isnan(seen).any() else "" if np.isfinite(seen).all() else "it overflowed"


def lost_precision(seen: Any, due: Any) -> str:
    """Say so if no element is further off than a 16-bit type would round it."""
    close = np.size(due) > 1 and not _wrong(seen, due, _CLOSE * np.abs(due)).any()
    return "it is right but for the last bits, as if it had passed through a narrower type" if close else ""


def wrong_tail(seen: Any, due: Ball) -> str:
    """Say "the last 3 elements were" if they, and only they, are wrong."""
    places = np.flatnonzero(_wrong(seen, due.mid, due.radius))
    if len(places) != seen.size - places[0] or places[0] <= seen.size // 2:
        return ""
    return "the last element was" if len(places) == 1 else f"the last {len(places)} elements were"


def _contributors(parts: Sequence[tuple[str, Floats]]) -> dict[str, Floats]:
    """Return what each rank added, then each device, leaving out one that is all there is."""
    by_rank: dict[str, Any] = {}
    by_device: dict[str, Any] = {}
    for name, part in parts:
        rank = name.partition(", ")[0]
        by_rank[rank], by_device[name] = by_rank.get(rank, 0) + part, by_device.get(name, 0) + part
    return {name: part for group in (by_rank, by_device) if len(group) > 1 for name, part in group.items()}


def _readings(due: Due) -> Iterator[tuple[str, Floats, bool]]:
    """Yield what other values would mean, and whether each is a sum that was left unfinished."""
    mid, contributors = due.value.mid, _contributors(due.parts)
    for name, part in contributors.items():
        yield f"{name}'s contribution is missing", mid - part, True
        yield f"{name}'s contribution was counted twice", mid + part, False
    bare = mid - sum(part for _, part in due.parts)
    for name, part in contributors.items():
        yield f"only {name} contributed", bare + part, True
    for count, partial in enumerate(itertools.accumulate(part for _, part in due.parts[:-1]), 1):
        yield f"only the first {count} of {len(due.parts)} arrays were summed", bare + partial, True
    yield from ((f"it is {text}", other, False) for text, other in due.lookalikes if other.shape == mid.shape)
    yield "it is all zeros", np.zeros_like(mid), bool(due.parts)


def read_pattern(seen: Any, due: Due, sizes: Mapping[str, int], *, updated: bool = False) -> str:
    """Put a wrong array into words, or return nothing. In an `updated` value, a wholly wrong step may look slight."""
    seen, mid = np.asarray(seen, dtype=np.float64), due.value.mid
    if seen.shape != mid.shape:
        return ""
    if reading := not_finite(seen):
        return reading
    wrong, tail = _wrong(seen, mid, due.value.radius), wrong_tail(seen, due.value)
    # Apart from a tail, a reading has to explain the elements that are right too.
    part = wrong if tail else np.ones_like(wrong)
    shown, slack = seen[part], 2 * np.broadcast_to(due.value.radius, seen.shape)[part]
    fitting = (each for each in _readings(due) if not _wrong(shown, each[1][part], slack).any())
    reading, _, unsummed = next(fitting, ("", None, False))
    if tail:
        return f"{tail} not summed" if unsummed else f"{tail} wrong" + (f": {reading}" if reading else "")
    reading = reading or factor(seen, mid, sizes, slack=due.value.radius)
    return reading or ("" if updated else lost_precision(seen, mid))
