"""Keeps a rank's weights at their start, but for a small move in another direction at each step.

Two runs with opposite moves show how the loss changes in that direction, which the gradient has to foretell.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kvproof.guest.protocol.shards import nudge_signs

from . import shards
from .changes import note_change
from .observer import Observer
from .tensors import local


class Nudges:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._starts: dict[str, Tensor] = {}
        if observer.plan.nudges:
            observer.before_step.append(self._move)

    def _move(self) -> None:
        note_change("in two runs its weights stayed near their start, to see how the loss follows them")
        sizes, step = self._observer.plan.nudges, self._observer.tape.window
        for name, weight in self._observer.models.trained().items():
            held = local(weight).data
            start = self._starts.setdefault(name, held.clone())
            if name in sizes and held.is_floating_point():
                move = shards.direction(weight, torch.tensor(nudge_signs(name, step), device="cpu")) * sizes[name]
                start = start + move.to(held.device, held.dtype).view(held.shape)
            held.copy_(start)
