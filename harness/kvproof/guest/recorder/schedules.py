"""Watches learning-rate schedulers, and steps a copy of them to learn what they will do."""

from __future__ import annotations

import collections
import contextlib
import gc
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kvproof.guest.protocol.schedules import Forecast, Schedule

from . import source_lines
from .forked import in_child
from .loaders import Loaders
from .observer import Observer
from .patching import wrap
from .tensors import number, unwatched

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

_FORECAST_EPOCHS = 300
_FEWEST_FORECAST_STEPS = 2000
_FORECAST_CPU_S = 2.0
_FORECAST_DEADLINE_S = 30.0


def forecast(optimizer: Optimizer, calls: list[LRScheduler], steps: int) -> Forecast:
    """Step each scheduler of `calls` once for each of `steps` steps.

    The copy is a forked process, since `deepcopy` would share a closure's variables with the script.
    """

    def work() -> dict[str, object]:
        gc.disable()  # a finaliser could stop the parent's loader workers
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        rates: list[float] = []
        limit = time.process_time() + _FORECAST_CPU_S
        try:
            while len(rates) < steps and time.process_time() < limit:
                for scheduler in calls:
                    scheduler.step()
                rates.append(sum(float(group["lr"]) for group in optimizer.param_groups))
        except Exception:
            return {"rates": rates, "exhausted": True}
        return {"rates": rates, "exhausted": False}

    with contextlib.suppress(OSError), unwatched():
        return Forecast(**in_child(work, deadline_s=_FORECAST_DEADLINE_S))
    return Forecast()


def _drives(scheduler: LRScheduler, optimizer: Optimizer) -> bool:
    """Libraries wrap optimizers, so match them by their parameter groups."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    return any(group is optimizer.param_groups[0] for group in groups)


class Schedules:
    def __init__(self, observer: Observer, loaders: Loaders) -> None:
        self._observer, self._loaders = observer, loaders
        observer.before_update.append(self._report)
        # A scheduler is held, so that no other takes its id.
        self._schedules: dict[int, tuple[LRScheduler, Schedule]] = {}
        self._calls: list[LRScheduler] = []  # a scheduler for each call that no optimizer's step has followed yet
        self._with_arguments: set[int] = set()  # such a scheduler's next calls cannot be foreseen
        self._last_calls: dict[int, list[LRScheduler]] = collections.defaultdict(list)  # by optimizer
        self._forecast: set[int] = set()
        self._in_scheduler = False
        wrap(torch.optim.lr_scheduler, "LRScheduler.step", self._step_scheduler, needed_by=("counts.schedule",))
        for name in ("SequentialLR", "ChainedScheduler", "ReduceLROnPlateau", "CosineAnnealingWarmRestarts"):
            wrap(torch.optim.lr_scheduler, f"{name}.step", self._step_scheduler, needed_by=())

    def _step_scheduler(self, original: Callable[..., Any], scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
        if self._in_scheduler or self._observer.channel.in_child:
            return original(scheduler, *args, **kwargs)
        follows_metric = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        argument = next(iter([*args, *kwargs.values()]), None)
        steps = self._schedules[id(scheduler)][1].steps + 1 if id(scheduler) in self._schedules else 0
        schedule = Schedule(steps, source_lines.site(), follows_metric, number(argument) if follows_metric else None)
        self._schedules[id(scheduler)] = scheduler, schedule
        self._calls.append(scheduler)
        if argument is not None:
            self._with_arguments.add(id(scheduler))
        self._in_scheduler = True
        try:
            return original(scheduler, *args, **kwargs)
        finally:
            self._in_scheduler = False

    def _report(self, optimizer: Optimizer) -> None:
        for scheduler, schedule in self._schedules.values():
            if _drives(scheduler, optimizer):
                self._observer.channel.send(schedule)
        calls = [scheduler for scheduler in self._calls if _drives(scheduler, optimizer)]
        self._calls = [scheduler for scheduler in self._calls if not _drives(scheduler, optimizer)]
        regular = bool(calls) and calls == self._last_calls[id(optimizer)]
        self._last_calls[id(optimizer)] = calls
        if regular and self._with_arguments.isdisjoint(map(id, calls)):
            self._send_forecast(optimizer, calls)

    def _send_forecast(self, optimizer: Optimizer, calls: list[LRScheduler]) -> None:
        plan = self._observer.plan
        if plan.listing_s and plan.rank == 0 and not plan.patient and id(optimizer) not in self._forecast:
            self._forecast.add(id(optimizer))
            steps = max(_FEWEST_FORECAST_STEPS, _FORECAST_EPOCHS * self._loaders.declared_batches())
            self._observer.channel.send(forecast(optimizer, calls, steps))
