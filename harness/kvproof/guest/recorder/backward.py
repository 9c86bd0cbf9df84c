"""Logs backward passes and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.events import Backward, Clip, Sketches
from kvproof.guest.protocol.script import Ending, Occurrence

from . import flat, shards, source_lines
from .hand_updates import HandUpdates
from .loaders import Loaders
from .observer import Observer
from .patching import by_name, wrap
from .tensors import folded, number, raw, tensors_in, unwatched

_MOST_BACKWARD_PASSES = 1024  # in one window; a script that makes more is taken never to step


def _is_undefined(loss: Tensor) -> bool:
    """A loss scaler's factor can make a float16 loss infinite, but never a NaN."""
    return bool((loss.isnan() if loss.dtype == torch.float16 else ~loss.isfinite()).any())


def log_clipping(
    observer: Observer, parameters: list[Tensor], limit: object, *, scale: float = 1.0, by_norm: bool = True
) -> None:
    """Call this just before the gradients are clipped. `scale` undoes a loss scale that is still in them."""
    if observer.active and not observer.inside_step and observer.plan.role in ("rank", "replay"):
        with observer.tape.paused():
            chosen = set(map(id, flat.in_place_of(parameters)))
            clipped = {name: each for name, each in observer.models.trained().items() if id(each) in chosen}
            sketches = shards.gradient_sketches(clipped, scale=scale)
            clip = Clip(source_lines.site(), number(limit) is not None, sketches, by_norm=by_norm)
            clip.squares = shards.gradient_squares(clipped) if observer.plan.nudges else {}
            observer.channel.send(clip)
            hidden = all(flat.is_replaced(each) and each.grad is None for each in parameters) and not clipped
            if parameters and hidden and by_norm and number(limit):
                event = Occurrence("clips-nothing", source_lines.site(), observer.tape.window, str(number(limit)))
                observer.channel.send(event)


class BackwardPasses:
    def __init__(self, observer: Observer, loaders: Loaders, hand_updates: HandUpdates) -> None:
        self._observer, self._loaders, self._tape, self._hand_updates = observer, loaders, observer.tape, hand_updates
        wrap(torch.autograd, "backward", self._backward)
        wrap(Tensor, "backward", self._tensor_backward)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(torch.nn.utils, name, self._clip, torch.nn.utils.clip_grad, needed_by=())

    def _tensor_backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # The method would switch the function modes off, and a checkpoint's second forward pass needs them.
        call = by_name(original, args, kwargs)
        torch.autograd.backward(call.pop("self"), call.pop("gradient", None), **call)

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        observer = self._observer
        if observer.in_backward or not self._tape.listening:
            return original(tensors, *args, **kwargs)
        if observer.plan.split.places and observer.plan.role == "rank":  # a later stage may have called no model
            observer.begin_step(())
        event = Backward(source_lines.site(), library=source_lines.calling_library())
        if self._tape.micro >= _MOST_BACKWARD_PASSES:
            self._loaders.list_epochs()
            observer.channel.end(Ending("stalled", f"{_MOST_BACKWARD_PASSES} backward passes", site=event.site))
        with self._tape.paused(), unwatched():
            for loss in tensors_in(tensors)[:1]:
                event.loss = number(loss.detach())
                observer.window.undefined |= event.loss is None and _is_undefined(loss.detach())
            for given in tensors_in([*args[:1], kwargs.get("grad_tensors")])[:1]:  # as in `loss.backward(minus_one)`
                observer.loss_terms.outside_autograd(given)
        observer.in_backward = True
        try:
            with self._adding_to(event.gradient):
                original(tensors, *args, **kwargs)
        finally:
            observer.in_backward = False
        with self._tape.paused(), unwatched():
            for weight in observer.models.trained().values():
                if weight.grad is not None:
                    observer.note_gradient(weight.grad)
        observer.channel.send(event)
        self._loaders.note_backward()
        self._tape.next_micro()
        self._hand_updates.note_backward()
        self._tape.align_randomness("after backward")

    @contextmanager
    def _adding_to(self, sketches: Sketches) -> Iterator[None]:
        """Sketch what reaches each weight inside. A hook sees that before it is accumulated or reduced."""
        sums: dict[str, Tensor] = {}

        def add(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                with unwatched():
                    sums[name] = folded(gradient) + sums.get(name, 0)

        with self._tape.paused(), unwatched():
            trained = self._observer.models.trained() if self._observer.plan.detail else {}
            trained = {name: each for name, each in trained.items() if each.requires_grad and not shards.is_split(each)}
            hooks = [flat.on_gradient(each, partial(add, name)) for name, each in trained.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        with unwatched():
            sketches.update({name: raw(total) for name, total in sums.items()})

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        log_clipping(
            self._observer, parameters, next(iter([*args, *kwargs.values()]), None), by_norm="norm" in original.__name__
        )
        with self._tape.paused():
            return original(parameters, *args, **kwargs)
