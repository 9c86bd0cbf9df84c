"""Tells the calls of a model that belong to a training step from those that evaluate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from .. import flat, source_lines
from ..forward import is_model
from ..observer import Observer
from ..patching import wrap
from ..weights import wrapped_by

Around = Callable[[Callable[[], Any], Module, Any], Any]  # gets the call to make, its module and its arguments


class Calls:
    """A teacher, or a generator whose samples are detached, gets no gradient either. But it is called at every step."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.before_training: list[Callable[[], None]] = []  # each is called at least once for a step
        self.around_evaluation: Around = lambda call, *_: call()
        self.in_training: dict[int, Module] = {}  # the models that training has called
        self._seen: dict[object, tuple[int, bool]] = {}  # by module and stack: the last window, and if it was routine
        self._stepped: dict[int, int] = {}  # by optimizer
        wrap(torch.nn, "Module._call_impl", self._call)
        observer.before_update.append(self._before_update)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepped[id(optimizer)] = self._stepped.get(id(optimizer), 0) + 1
        self._trains()

    @property
    def _in_first_steps(self) -> bool:
        """Whether a call may be one of every step, though it has not been seen before."""
        return max(self._stepped.values(), default=0) < 2

    def _trains(self) -> None:
        for listener in self.before_training:
            listener()

    def _call(self, original: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if observer.model_depth or observer.in_backward or not (observer.active and is_model(module)):
            return original(module, *args, **kwargs)
        own = wrapped_by(module)
        if self._evaluates(own):
            return self.around_evaluation(lambda: original(module, *args, **kwargs), own, (args, kwargs))
        self.in_training[id(own)] = own
        if torch.is_grad_enabled() or not self._in_first_steps:  # else it may be a part of an evaluation
            self._trains()
        return original(module, *args, **kwargs)

    def _evaluates(self, module: Module) -> bool:
        if torch.is_grad_enabled() and module.training and any(each.requires_grad for each in flat.parameters(module)):
            return False
        if not (torch.is_grad_enabled() or module.training) and self._is_trained(module):
            return True
        window = self._observer.tape.window
        place = (id(module), *((id(frame.f_code), frame.f_lineno) for frame in source_lines.frames()))
        last, routine = self._seen.get(place, (window, self._in_first_steps))
        if last < window:
            routine = window - last <= len(self._stepped)
        self._seen[place] = window, routine
        return not routine

    def _is_trained(self, module: Module) -> bool:
        trained = set(map(id, self._observer.models.trained().values()))
        return any(id(weight) in trained or hasattr(weight, "full_tensor") for weight in flat.parameters(module))
