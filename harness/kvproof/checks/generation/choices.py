"""Draws that store scenarios and training scenarios share."""

from collections.abc import Sequence
from typing import TypeVar

from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.training_plan import OPTIMIZERS
from kvproof.guest.protocol.operations import DType, Shape

T = TypeVar("T")

SOMETIMES = st.sampled_from([False, False, False, True])
REPLICA = st.integers(0, 15)  # taken modulo the replica count

_SMALL = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)
_NEAR_A_BOUNDARY = st.builds(lambda power, offset: (2**power + offset,), st.integers(5, 16), st.integers(-3, 3))


def rarely(draw: st.DrawFn, usual: T, others: Sequence[T]) -> T:
    """Draw `usual`, or one time in four one of the others, if there are any."""
    unusual, which = draw(SOMETIMES), draw(st.integers(0, 7))
    return others[which % len(others)] if unusual and others else usual


def uses(draw: st.DrawFn, context: CheckContext, feature: str) -> bool:
    return draw(SOMETIMES) and context.offers(feature)


def tuning(draw: st.DrawFn, context: CheckContext) -> str:
    """Draw none half of the time."""
    tunings, tuned, which = context.offer.tunings, draw(st.booleans()), draw(st.integers(0, 63))
    return tunings[which % len(tunings)] if tuned and tunings else ""


def shape(draw: st.DrawFn) -> Shape:
    return draw(_NEAR_A_BOUNDARY if draw(st.integers(0, 7)) == 7 else _SMALL)


def dtype(draw: st.DrawFn, context: CheckContext) -> DType:
    others: tuple[DType, ...] = ("float64", "float16", "bfloat16")
    return rarely(draw, "float32", [each for each in others if context.offers(each)])


def optimizer_name(draw: st.DrawFn, context: CheckContext) -> str:
    return draw(st.sampled_from([name for name, each in OPTIMIZERS.items() if context.offers(each.name)]))
