"""Follows a long run, in the role `life`. No operator is watched there, so the script runs at nearly its own speed."""

from __future__ import annotations

from .. import collectives
from ..loaders import Loaders
from ..observer import Observer
from ..operators import Operators
from . import clock, lines, own_values
from .calls import Calls
from .evaluations import Evaluations
from .figures import Figures
from .files import Files
from .snapshots import Snapshots
from .templates import Templates


def follow(observer: Observer, operators: Operators, loaders: Loaders) -> Evaluations:
    """Return what has to be wound up when the script ends."""
    lines.follow(observer)  # first, so that the lines are logged before the collective that they lead to
    collectives.watch(operators.note_collective)
    figures = Figures(observer)
    Files(observer, figures)
    Templates(observer)
    calls = Calls(observer)
    Snapshots(observer, calls)
    if observer.plan.life.weights not in ("", "keep"):
        clock.count_calls(observer.plan.life.began)
    else:
        own_values.follow(observer)
    return Evaluations(observer, calls, loaders, figures)
