"""What an optimizer's step did to the weights, and what a loss scaler did around it."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Routine, Sketches


@dataclass
class Stepped(Message):
    """The end of an optimizer's step."""

    index: int  # of its `Update`; the last one, if the step called a closure several times
    kind: str = ""  # the optimizer's class
    stock: bool = False  # its step is one of torch's own, which treat each weight by itself
    held: list[str] = field(default_factory=list)  # the weights below that are in this optimizer
    before: Sketches = field(default_factory=dict)  # those, and the trainable ones that are in no optimizer here
    after: Sketches = field(default_factory=dict)
    moved: dict[str, float] = field(default_factory=dict)  # the norm of each one's change, if the step drew numbers
    sizes: dict[str, int] = field(default_factory=dict)  # their elements, likewise
    left_out: int = 0  # weights that are too large
    settings: dict[str, list[float]] = field(default_factory=dict)  # the script's own, such as "lr", in group order
    handed: list[str] = field(default_factory=list)  # the keys of those that a replay takes from the ranks
    precision: list[str] = field(default_factory=list)  # the 16-bit dtypes with which the step computed
    draws: bool = False  # random numbers
    communicates: str = ""  # the line of its first collective
    compresses: bool = False  # it sent few distinct values, or mostly zeros
    grouped: dict[str, dict[str, float]] = field(default_factory=dict)  # by weight: its group's own rate and decay
    inherited: Sketches = field(default_factory=dict)  # a split model's weights as the step began, before a hand-over


@dataclass
class Scaled(Routine):
    """A loss scaler has multiplied a loss."""

    site: str
    scale: float
    loss: float | None  # before that
    provoked: bool = False  # kvproof makes one element of the last rank's gradient overflow in this pass


@dataclass
class Unscaled(Routine):
    """A loss scaler starts to divide an optimizer's gradients, and to look for an overflow in them."""

    site: str
    changed_at: str = ""  # the last line that wrote to a scaled gradient; only in a scaler's probe


@dataclass
class ScaleUpdated(Routine):
    """A loss scaler has ended an iteration."""

    site: str
