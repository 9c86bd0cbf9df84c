"""The oracle's answer for one observation."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvproof.oracle.error_bounds import Ball, Floats


@dataclass(frozen=True)
class Expected:
    value: Ball
    effect: float | None = None  # the size of one replica's part in it; the bound must be well below this
    parts: Sequence[tuple[str, Floats]] = ()  # each contributor's name, and what it added
    lookalikes: Sequence[tuple[str, Floats]] = ()  # what a match with this other value would mean
