"""Decides which processes are ranks. kvproof may start them as such; any other becomes one by joining the group."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvproof.guest.protocol.script import Ending, Joined, LaunchesItself, Stopped

from . import descendants, source_lines
from .changes import note_change
from .observer import Observer
from .patching import wrap

_RANK_PID = "KVPROOF_RANK_PID"  # in the variables, so that new interpreters inherit it too


def is_helper() -> bool:
    """Say whether this process was started by a rank that had joined its group, or begun to train."""
    return os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid())


class Membership:
    def __init__(self, observer: Observer, on_joining: Callable[[], None]) -> None:
        self._observer, self._channel, self._on_joining = observer, observer.channel, on_joining
        observer.tape.stop_listening()
        register_optimizer_step_pre_hook(self._before_step)
        if observer.plan.world == 1 and observer.plan.launch != "ranks":
            wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)

    def become(self, rank: int, *, for_certain: bool = True) -> None:
        self._observer.become_rank(rank)
        self._channel.join(rank, for_certain=for_certain)
        self._on_joining()

    def join_group(self, rank: int, world: int) -> None:
        """Take the place that the script passes to `init_process_group`, or stop if this run has no such place."""
        plan, channel = self._observer.plan, self._channel
        if plan.launch == "ranks":
            is_as_given = (rank, world) == (plan.rank, plan.world)
            if not channel.is_first or (not is_as_given and descendants.below(os.getpid())):
                channel.halt(LaunchesItself())
            if world == plan.world and rank != plan.rank:
                self._refuse(f"rank {rank}, where its launcher says {plan.rank}")
        if world != plan.world:
            self._refuse(f"a world size of {world}, where {plan.world} was asked for")
        if world == 1 and rank > 0:
            note_change("on one device, the processes that it starts beyond rank 0 were stopped")
            channel.halt(Stopped())
        if not 0 <= rank < world:
            self._refuse(f"rank {rank}, in a world of {world}")
        if channel.in_child:
            self.become(rank)
        channel.tell(Joined(rank))
        os.environ[_RANK_PID] = str(os.getpid())

    def _refuse(self, place: str) -> NoReturn:
        site = source_lines.site()
        self._channel.halt(Ending("refused", f"it joins its process group at {site} with {place}", site=site))

    def _make_optimizer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """On one device a script need not join a group. The process that trains is then the rank."""
        if self._channel.in_child and not is_helper():
            self.become(0, for_certain=False)
        original(*args, **kwargs)

    def _before_step(self, *_: Any) -> None:
        if not self._channel.in_child:
            os.environ.setdefault(_RANK_PID, str(os.getpid()))
