"""Notices where a split model's gradients are scaled by a number that is no count, as in clipping by hand."""

from __future__ import annotations

import math
from typing import Any

from kvproof.guest.protocol.events import Clip

from . import shards, source_lines
from .observer import Observer
from .tensors import address, local, number, tensors_in, unwatched

_SCALINGS = ("aten.mul_.", "aten.div_.", "aten._foreach_mul_.", "aten._foreach_div_.")


def _is_a_count(factor: float) -> bool:
    return not factor or any(math.isclose(each, round(each), rel_tol=1e-6) for each in (factor, 1 / factor))


class HandClipping:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._logged = observer, -1
        self._is_split: bool | None = None  # known by the first scaling

    def note(self, operator: Any, args: Any) -> None:
        """Call this before an operator runs."""
        observer, tape = self._observer, self._observer.tape
        if self._logged == tape.window or observer.in_backward or observer.inside_step or not observer.active:
            return
        if self._is_split is False or not (observer.window.differentiated and str(operator).startswith(_SCALINGS)):
            return
        with tape.paused(), unwatched():
            if self._is_split is None:
                self._is_split = observer.plan.split.computes_apart or observer.models.is_split()
            weights = observer.models.trained()
            gradients = {address(local(each.grad)) for each in weights.values() if each.grad is not None} - {0}
            scaled = any(address(local(each)) in gradients for each in tensors_in(args[:1]))
            if self._is_split and scaled and not _is_a_count(number(args[1]) or 0.0):
                self._logged = tape.window
                # A probe of the slope needs the gradient from before, whatever the number is.
                is_certain = bool(observer.plan.nudges)
                event = Clip(source_lines.site(), True, shards.gradient_sketches(weights), True, is_certain)
                event.squares = shards.gradient_squares(weights) if observer.plan.nudges else {}
                observer.channel.send(event)
