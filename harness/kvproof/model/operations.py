"""What every kind of scenario is made of: array recipes, optimizers, and the operations that kvproof performs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MAX_ELEMENTS = 1 << 26  # in one array

DType = Literal["float16", "bfloat16", "float32", "float64"]
Shape = tuple[Annotated[int, Meta(ge=1)], ...]
Index = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]


class Data(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part of a scenario file."""


class Recipe(Data, frozen=True):
    """An array of `scale` x whole numbers from `low` to `high`, fixed by `seed`.

    With `rows` it is row-sparse, and holds only those rows of `shape`.
    """

    shape: Shape
    seed: Index = 0
    low: int = 0
    high: int = 0
    scale: float = 1.0
    dtype: DType = "float32"
    rows: tuple[Index, ...] | None = None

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


class Schedule(Data, frozen=True):
    """A learning rate for each position p, which starts at 0.

    `factor`: base x factor^(p // every). `linear`: base x (1 - p / length); see the convention `linear_start`.
    """

    form: Literal["factor", "linear"]
    base: float | None = None  # None: the optimizer's learning rate
    factor: float = 0.5
    every: Count = 1
    length: Count = 16


class Optimizer(Data, frozen=True):
    """An update rule. `options` has MXNet's names; one that is absent has the default that the driver declares."""

    name: Literal["sgd", "nag", "adam", "adamax", "ftml", "rmsprop", "adagrad"]
    options: dict[str, float] = field(default_factory=dict)
    schedule: Schedule | None = None


class Operation(Data, frozen=True, tag_field="op"):
    pass


class Meet(Operation, frozen=True, tag="meet"):
    """Wait until every living rank has come this far. It goes through kvproof, not through the target."""


class Delay(Operation, frozen=True, tag="delay"):
    """Hold one rank back."""

    rank: Index
    duration_s: Annotated[float, Meta(ge=0, le=5)]


class Die(Operation, frozen=True, tag="die"):
    """Kill one rank's process."""

    rank: Index
