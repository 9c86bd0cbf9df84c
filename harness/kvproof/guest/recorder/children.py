"""The script's processes that are no ranks. None is recorded, but one that trains must not go unnoticed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from kvproof.guest.protocol.script import Occurrence

from . import source_lines
from .observer import Observer
from .patching import wrap

_PATIENCE_S = 10.0  # for a child that outlives the script to end, or to take a step
_POLL_S = 0.05


class Children:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._forked: list[int] = []
        self._told: set[str] = set()
        self._inherited: list[Optimizer] = []  # in a child, the optimizers that the recorded process had
        os.register_at_fork(after_in_child=self._inherit)
        wrap(os, "fork", self._fork)
        register_optimizer_step_pre_hook(self._before_step)

    def _inherit(self) -> None:
        self._inherited, self._forked = self._inherited or list(self._observer.models.optimizers), []

    def _fork(self, original: Callable[[], int]) -> int:
        child = original()
        if child and source_lines.called_by_user():
            self._forked.append(child)
        return child

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._observer.channel.in_child:
            shares = _parameters([optimizer]) & _parameters(self._inherited)
            what = "child-trains" if shares else "child-trains-another"
            if what not in self._told:
                self._told.add(what)
                self._observer.channel.tell(Occurrence(what, source_lines.site()))

    def wait(self) -> None:
        """Give the children that the script left running a moment, since one may go on with the training."""
        deadline = time.monotonic() + _PATIENCE_S
        for child in self._forked:
            with contextlib.suppress(ChildProcessError):  # the script has waited for it
                while not os.waitpid(child, os.WNOHANG)[0]:
                    if time.monotonic() > deadline:
                        self._observer.channel.send(Occurrence("child-outlives"))
                        return
                    time.sleep(_POLL_S)


def _parameters(optimizers: list[Optimizer]) -> set[int]:
    return {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
