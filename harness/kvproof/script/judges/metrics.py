"""Finds by experiment which of a script's figures are metrics: those that follow the weights that it evaluates."""

import math
from collections import Counter
from dataclasses import dataclass

from kvproof.guest.protocol.life import Evaluation, Figure

Slot = tuple[str, int, int, int]  # a figure's name and position, which of those it is, and how many there are


@dataclass(frozen=True)
class Metric:
    """One figure, as the ranks gave it and as one device did with their weights."""

    slot: Slot
    actual: Figure
    expected: Figure

    @property
    def gap(self) -> float:
        return relative_gap(self.actual.value, self.expected.value)

    def agrees(self, rounding: float) -> bool:
        return are_close(self.actual, self.expected, rounding)

    @property
    def label(self) -> str:
        """Return the words that lead up to it."""
        *before, _ = self.actual.name.split("#")
        leads = (" ".join(text.split()[-4:]).strip(" :=,|/*{('\"") for text in before[: self.actual.position + 1])
        return next(filter(None, reversed(list(leads))), self.actual.name[:60])


def relative_gap(one: float, other: float) -> float:
    if one == other or (math.isnan(one) and math.isnan(other)):
        return 0.0
    return abs(one - other) / max(abs(one), abs(other)) if math.isfinite(one - other) else math.inf


def are_close(one: Figure, other: Figure, rounding: float) -> bool:
    """Values that only rounding parts may still be printed one digit apart."""
    printed = 0.0 if one.is_whole and other.is_whole else min(one.unit, other.unit)
    allowed = 1.01 * printed + rounding * max(abs(one.value), abs(other.value))
    return not relative_gap(one.value, other.value) or abs(one.value - other.value) <= allowed < math.inf


def look_alike(one: Figure, other: Figure) -> bool:
    """Say whether two figures may be one value, printed with any numbers of digits."""
    return abs(one.value - other.value) <= max(one.unit, other.unit, 1e-7 * abs(one.value))


def slots(event: Evaluation) -> dict[Slot, Figure]:
    times = Counter((figure.name, figure.position) for figure in event.figures)
    seen: Counter[tuple[str, int]] = Counter()
    found = {}
    for figure in event.figures:
        seen[key := (figure.name, figure.position)] += 1
        found[(*key, seen[key], times[key])] = figure
    return found


def moved(one: Evaluation, other: Evaluation) -> set[Slot]:
    """Return the figures that two runs give with different values."""
    first, second = slots(one), slots(other)
    return {slot for slot in first.keys() & second.keys() if relative_gap(first[slot].value, second[slot].value)}


def among(chosen: set[Slot], on_ranks: Evaluation, on_one: Evaluation, *, is_first: bool) -> list[Metric]:
    """A whole number may be the step at which a metric was best, so it counts only where there is nothing else."""
    actual, expected = slots(on_ranks), slots(on_one)
    found = [Metric(slot, actual[slot], figure) for slot, figure in expected.items() if slot in chosen & actual.keys()]
    fractions = [each for each in found if not (each.actual.is_whole and each.expected.is_whole)]
    return fractions or (found if is_first else [])
