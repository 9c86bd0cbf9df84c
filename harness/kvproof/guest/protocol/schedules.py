"""What a script's learning-rate schedulers do."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message


@dataclass
class Schedule(Message):
    """One scheduler of the optimizer that is about to step."""

    steps: int
    site: str = ""
    follows_metric: bool = False
    metric: float | None = None


@dataclass
class Forecast(Message):
    """The learning rates of the steps after this one, from a copy of the schedulers that went on as they began."""

    rates: list[float] = field(default_factory=list)  # each summed over the parameter groups
    exhausted: bool = False  # the next call raised
