"""What a script keeps from step to step, apart from what its optimizers train, and what becomes of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Routine


@dataclass
class StatePiece(Message):
    """One tensor, array or number."""

    # "weight" and "buffer" are registered in a module, and an "attribute" is not. A "shadow" is one of a copy of the
    # weights outside any module. A "variable" is any other that the script can reach.
    kind: str
    shape: list[int]
    dtype: str
    sketch: bytes
    unordered: list[bytes] = field(default_factory=list)  # for each axis, a sketch that the order along it leaves alone
    # What went into it: "reduced" or "broadcast" by a collective, "pooled" over an axis, "picked" by random indices,
    # or the "local" statistics of a normalisation layer. It is "stored" if it was last changed by overwriting a part.
    origins: list[str] = field(default_factory=list)
    site: str = ""  # where it was last computed


@dataclass
class StateSeen(Message):
    """The state as a step first calls a model: the pieces that have changed since the last time, or have gone."""

    step: int
    changed: dict[str, StatePiece]
    gone: list[str]


@dataclass
class StateUsed(Message):
    """Something that happened to some pieces.

    "feeds": they reach the loss of several steps, and "feeds-unreduced": by way of no collective. "carried" and
    "carried-unreduced": their new values come from their old ones. "applied": they are broadcast over a batch.
    "multiplied": they reach a matrix product. "input": they reach a model's input. "computed-with": a model computes
    with them.
    """

    how: str
    names: list[str]
    site: str = ""


@dataclass
class StateOverwritten(Message):
    """DDP's broadcast has replaced values of this rank's with rank 0's."""

    step: int
    sketches: dict[str, bytes]  # before it


@dataclass
class MeanReduced(Routine):
    """A rank all-reduces a mean over its samples, or a known multiple of that such as their sum."""

    step: int  # the last that has begun
    site: str
    turn: int  # among those of its line in this step
    elements: int
    sketch: bytes  # of the mean


@dataclass
class InputShape(Routine):
    """Of the first tensor that a model is trained on."""

    shape: list[int]
