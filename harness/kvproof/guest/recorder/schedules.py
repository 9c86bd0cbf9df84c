"""Watches learning-rate schedulers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kvproof.guest.protocol.schedules import Outline, Schedule

from . import outline, source_lines
from .observer import Observer
from .patching import wrap
from .tensors import number


class Schedules:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        observer.before_update.append(self._report)
        self._schedules: dict[int, dict[str, Any]] = {}
        self._in_scheduler = False
        wrap(torch.optim.lr_scheduler, "LRScheduler.step", self._step_scheduler, needed_by=("counts.schedule",))
        for name in ("SequentialLR", "ChainedScheduler", "ReduceLROnPlateau", "CosineAnnealingWarmRestarts"):
            wrap(torch.optim.lr_scheduler, f"{name}.step", self._step_scheduler, needed_by=())

    def _step_scheduler(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_scheduler:
            return original(scheduler, *args, **kwargs)
        follows_metric = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self._schedules[id(scheduler)] = {
            "steps": self._schedules.get(id(scheduler), {"steps": -1})["steps"] + 1,
            "site": source_lines.site(),
            "follows_metric": follows_metric,
            "metric": number(next(iter([*args, *kwargs.values()]), None)) if follows_metric else None,
            "lengths": outline.scheduler_lengths(scheduler),
            "scheduler": scheduler,  # held, so that no other takes its id
        }
        self._in_scheduler = True
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._in_scheduler = False

    def _schedules_of(self, optimizer: Any) -> list[dict[str, Any]]:
        """Libraries wrap optimizers, so match them by their parameter groups."""
        return [
            schedule
            for schedule in self._schedules.values()
            if schedule["scheduler"].optimizer.param_groups[0] is optimizer.param_groups[0]
        ]

    def _report(self, optimizer: Any) -> None:
        channel = self._observer.channel
        if self._observer.tape.window == 0:
            channel.send(Outline(outline.script_lengths(), outline.loop_turns()))
        for schedule in self._schedules_of(optimizer):
            channel.send(Schedule(**{name: value for name, value in schedule.items() if name != "scheduler"}))
