"""What the ranks of a world observed while they played a scenario."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from kvproof.guest.protocol.observations import Quantity

T = TypeVar("T")


class Place(NamedTuple, Generic[T]):
    """Names one observation. `operation` is an index into the rank's operations; -1 is setting up."""

    operation: int
    step: int  # within a training operation, from 0
    rank: int
    quantity: Quantity[T]


@dataclass(frozen=True)
class Mishap:
    """Why a rank did not finish."""

    cause: Literal["raised", "crashed", "hung"]
    rank: int | None
    operation: int | None  # None: the world had not started
    message: str


@dataclass
class History:
    observations: dict[Place[Any], object] = field(default_factory=dict)
    mishaps: list[Mishap] = field(default_factory=list)  # the first to occur comes first
    cards: dict[tuple[int, int], str] = field(default_factory=dict)  # by rank and device: where its arrays were
    output: str = ""  # after a mishap, the end of what the world printed

    def get(self, place: Place[T]) -> T | None:
        return cast("T | None", self.observations.get(place))
