"""Follows a long run, in the role `life`. No operator is watched there, so the script runs at nearly its own speed."""

from __future__ import annotations

from .. import collectives
from ..observer import Observer
from ..operators import Operators


def follow(observer: Observer, operators: Operators) -> None:
    collectives.watch(operators.note_collective)
