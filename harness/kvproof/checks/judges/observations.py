"""How a judge gets at the evidence in a history."""

from typing import TypeVar, cast

from kvproof.guest.protocol.observations import REFUSAL
from kvproof.model.errors import CannotTell
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place

T = TypeVar("T")


class CutShort(Exception):
    """The evidence ends here because of a mishap, which is then the finding."""


def evidence(history: History, place: Place[T]) -> T:
    """Return an observation that must be there."""
    if place in history.observations:
        return cast(T, history.observations[place])
    if history.mishaps:
        raise CutShort
    raise CannotTell(f"rank {place.rank} did not report `{place.quantity}` for operation {place.operation}")


def must_be_refused(history: History, operation: int, rank: int, why: str) -> Finding | None:
    if evidence(history, Place(operation, 0, rank, REFUSAL)) is not None:
        return None
    message = f"rank {rank} raised no error, although {why}"
    return Finding("fail", "not-refused", message, f"rank {rank}", "no error", "an error")
