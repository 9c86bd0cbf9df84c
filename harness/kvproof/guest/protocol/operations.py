"""What every kind of scenario is made of: array recipes, optimizers, and the operations that kvproof performs.

The annotations are also the schema of a scenario file. Only kvproof evaluates them, so an old Python skips the
type aliases.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Dict, NamedTuple

from kvproof.guest.protocol import Message

MAX_ELEMENTS = 1 << 26  # in one array


class Within(NamedTuple):
    """The least and the greatest value that a scenario file may give a number."""

    low: int
    high: int | None = None


if sys.version_info >= (3, 10):
    from typing import Annotated, Literal

    DType = Literal["float16", "bfloat16", "float32", "float64"]
    Index = Annotated[int, Within(0)]
    Count = Annotated[int, Within(1)]
    Shape = Sequence[Count]


@dataclass(frozen=True)
class Data(Message):
    """A part of a scenario. Its sequences are tuples in kvproof, and lists in a guest."""

    namespace = "scenario."


class Subscriptable(Data, Dict[str, object]):
    """A part that drivers receive. It is also a dict of its fields, so they can index it or write it as JSON."""

    def __post_init__(self) -> None:
        self.update(vars(self))


class Options(Dict[str, float]):
    """An optimizer's options. Drivers may read them as attributes too."""

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class ArraySpec(Subscriptable):
    """An array of `scale` x whole numbers from `low` to `high`, fixed by `seed`.

    With `rows` it is row-sparse, and holds only those rows of `shape`.
    """

    shape: Shape
    seed: Index = 0
    low: int = 0
    high: int = 0
    scale: float = 1.0
    dtype: DType = "float32"
    rows: Sequence[Index] | None = None

    def __post_init__(self) -> None:
        elements = 1
        for length in self.shape:
            elements *= length
        if not self.shape or elements > MAX_ELEMENTS:
            raise ValueError(f"an array has from 1 to {MAX_ELEMENTS} elements, and at least one axis")
        if not -(1 << 24) <= self.low <= self.high <= 1 << 24:
            raise ValueError("`low` is at most `high`, and both lie within 2^24 of zero")
        if self.rows and max(self.rows) >= self.shape[0]:
            raise ValueError(f"row {max(self.rows)} lies outside shape {self.shape}")
        super().__post_init__()


@dataclass(frozen=True)
class Schedule(Subscriptable):
    """A learning rate for each position p, which starts at 0.

    `factor`: base x factor^(p // every). `linear`: base x (1 - p / length); see the convention `linear_start`.
    """

    form: Literal["factor", "linear"]
    base: float | None = None  # None: the optimizer's learning rate
    factor: float = 0.5
    every: Count = 1
    length: Count = 16


@dataclass(frozen=True)
class Optimizer(Subscriptable):
    """An update rule. `options` has MXNet's names; one that is absent has the default that the driver declares."""

    name: Literal["sgd", "nag", "adam", "adamw", "adamax", "ftml", "rmsprop", "adagrad"]
    options: dict[str, float] = field(default_factory=dict)
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", Options(self.options))
        super().__post_init__()


@dataclass(frozen=True)
class BaseScenario(Data):
    kind: str = field(init=False, repr=False, compare=False)  # each subclass's name in a scenario file

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.kind)  # msgspec encodes only what an instance holds


@dataclass(frozen=True)
class Operation(Data):
    op: str = field(init=False, repr=False, compare=False)  # each subclass's name in a scenario file

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", self.op)  # msgspec encodes only what an instance holds


@dataclass(frozen=True)
class Meet(Operation):
    """Wait until every living rank has come this far. It goes through kvproof, not through the target."""

    op = "meet"


@dataclass(frozen=True)
class Delay(Operation):
    """Hold one rank back."""

    op = "delay"
    rank: Index
    duration_s: Annotated[float, Within(0, 5)]


@dataclass(frozen=True)
class Die(Operation):
    """Kill one rank's process."""

    op = "die"
    rank: Index
