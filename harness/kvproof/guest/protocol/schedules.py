"""What a script's learning-rate schedulers do."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message


@dataclass
class Schedule(Message):
    steps: int
    site: str = ""
    follows_metric: bool = False
    metric: float | None = None
    lengths: dict[str, int] = field(default_factory=dict)  # the numbers of steps that it was built with


@dataclass
class Outline(Message):
    lengths: dict[str, int]
    loop_turns: int
