"""Logs what loss scalers do. In a probe it also lowers their scale, and later makes one rank's gradient overflow."""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.script import Ending
from kvproof.guest.protocol.updates import Scaled, ScaleUpdated, Unscaled

from . import source_lines
from .observer import Observer
from .patching import wrap
from .tensors import number, tensors_in, unwatched

_LOWERED = 1 / 4  # a power of two, so that nothing rounds otherwise
_ITERATIONS_AFTER, _MOST_PASSES_AFTER = 2, 256  # the provoked overflow


def scaler_owner() -> Any:
    return torch.amp if hasattr(torch.amp, "GradScaler") else torch.cuda.amp


def _farthest_weight(loss: Tensor) -> Tensor | None:
    """Go by the graph, since a sharded model computes with gathered copies of its weights."""
    waiting: collections.deque[Any] = collections.deque([loss.grad_fn])
    seen, found = {loss.grad_fn}, None
    while waiting:
        node = waiting.popleft()
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            found = node.variable
        for earlier, _ in getattr(node, "next_functions", ()):
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return found


def _overflow_once(weight: Tensor) -> None:
    """An overflow strikes a few elements. One that struck all would reach every shard, and so every rank."""

    def spoil(gradient: Tensor) -> Tensor:
        hook.remove()
        with unwatched():
            sparse = gradient.layout != torch.strided
            spoilt = gradient.coalesce().clone() if sparse else gradient.clone()
            values = spoilt._values() if sparse else spoilt
            if values.numel():
                values[(0,) * values.dim()] = math.inf
        return spoilt

    hook = weight.register_hook(spoil)


class Scalers:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._classes: set[type] = set()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inside: set[str] = set()  # a subclass's method may call the one that it overrides
        self._iterations = 0
        self._provoked_in: int | None = None
        self._passes_since = 0
        self._changed_at = ""
        wrap(scaler_owner(), "GradScaler.__init__", self._note_scaler, needed_by=("equivalence.update",))
        if observer.plan.overflow_at:
            observer.on_gradient_write = self._note_write

    def _note_scaler(self, original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if type(scaler) not in self._classes:
            self._classes.add(type(scaler))
            hooks = {"scale": self._scale, "unscale_": self._unscale, "update": self._update}
            for name, hook in {**hooks, "load_state_dict": self._load}.items():
                wrap(type(scaler), name, functools.partial(self._outermost, name, hook), needed_by=())
        self._scalers.add(scaler)
        self._lower([scaler])

    def _outermost(
        self, name: str, hook: Callable[..., Any], original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        call = functools.partial(original, scaler, *args, **kwargs)
        if name in self._inside or not scaler.is_enabled() or not self._tape.listening:
            return call()
        self._inside.add(name)
        try:
            return hook(scaler, call, [*args, *kwargs.values()])
        finally:
            self._inside.discard(name)

    def _lower(self, scalers: list[Any]) -> None:
        plan = self._observer.plan
        if plan.overflow_at and self._iterations == plan.rescale_after:
            with unwatched():
                for scaler in (each for each in scalers if each.is_enabled()):
                    scaler._init_scale *= _LOWERED
                    if scaler._scale is not None:
                        scaler._scale.mul_(_LOWERED)

    def _load(self, scaler: Any, call: Callable[[], None], _: Any) -> None:
        call()
        self._lower([scaler])

    def _scale(self, scaler: Any, call: Callable[[], Any], arguments: Any) -> Any:
        observer, scaled = self._observer, call()
        losses = [each for each in tensors_in(arguments) if each.grad_fn is not None]
        if observer.plan.role != "rank" or not losses:
            return scaled
        with self._tape.paused(), unwatched():
            event = Scaled(source_lines.site(), float(scaler.get_scale()), number(losses[0].detach()))
            if self._provoked_in is None and 0 < observer.plan.overflow_at <= self._tape.window:
                self._provoked_in, event.provoked = self._iterations, True
                weight = _farthest_weight(losses[0])
                if observer.plan.rank == observer.plan.world - 1 and weight is not None:
                    _overflow_once(weight)
        observer.log(event)
        self._changed_at = ""
        if self._provoked_in is not None:
            self._passes_since += 1
            if self._iterations >= self._provoked_in + _ITERATIONS_AFTER or self._passes_since > _MOST_PASSES_AFTER:
                observer.channel.end(Ending("stopped"))
        return scaled

    def _note_write(self) -> None:
        if "unscale_" not in self._inside:
            self._changed_at = source_lines.site()

    def _unscale(self, _: Any, call: Callable[[], None], __: Any) -> None:
        if self._observer.plan.role == "rank":
            self._observer.log(Unscaled(source_lines.site(), self._changed_at))
        call()

    def _update(self, _: Any, call: Callable[[], None], __: Any) -> None:
        call()
        self._iterations += 1
        self._lower(list(self._scalers))
        if self._observer.plan.role == "rank":
            self._observer.log(ScaleUpdated(source_lines.site()))
