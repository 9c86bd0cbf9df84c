"""Logs what each optimizer step does to the weights, and how it goes about that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvproof.guest.protocol.events import Sketches
from kvproof.guest.protocol.updates import Stepped

from . import flat, shards, source_lines
from .handover import RECIPE, Handover, settings_of
from .observer import Observer
from .tensors import dtype_name, foreign_random_state, local, number, tensors_in, unwatched

_LARGE = 1 << 20  # elements
_GROUPED_STEPS = 4  # a warm-up may give all groups a rate of 0 at first
_FEWEST_TO_TELL, _MOST_TO_TELL = 8, 1 << 12  # elements of a message, to see whether it is compressed


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _sketches(weights: dict[str, Tensor]) -> Sketches:
    return {name: shards.sketch(weight) for name, weight in weights.items()}


def _grouped(optimizer: Optimizer, weights: dict[str, Tensor]) -> dict[str, dict[str, float]]:
    names, found = {id(weight): name for name, weight in weights.items()}, {}
    for group, members in zip(optimizer.param_groups, flat.groups_of(optimizer)):
        own = {key: float(group[key]) for key in ("lr", "weight_decay") if number(group.get(key)) is not None}
        found.update({names[id(each)]: own for each in members if id(each) in names})
    return found


def _is_compressed(message: Tensor) -> bool:
    """Signs and quantised values come in few sizes, and the largest few of a gradient come with their indices."""
    if type(message) is not Tensor or message.layout != torch.strided or message.numel() < _FEWEST_TO_TELL:
        return False
    if not message.is_floating_point() or message.element_size() == 1:
        return not message.is_complex()
    sample = message.detach().flatten()[:_MOST_TO_TELL]
    return bool(sample.any()) and 4 * len(sample.abs().unique()) <= len(sample)


class Updates:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._handover = Handover(observer)
        self._event: Stepped | None = None  # of the step in progress
        self._weights: dict[str, Tensor] = {}
        self._withheld: list[tuple[Tensor, Tensor | None]] = []  # weights and their gradients
        self._foreign_state: object = None
        self._drawing: set[int] = set()  # the optimizers that have drawn random numbers in a step
        self._optimizer = 0
        self._copies: dict[str, Tensor] = {}
        self._inherited: Sketches = {}
        observer.before_step.append(self._note_inherited)

    def _note_inherited(self) -> None:
        """Leave out a weight to which noise may have been added, since its shards draw other numbers than the whole."""
        observer = self._observer
        if 0 < self._tape.window < observer.plan.steps and observer.follows_changes:
            weights = observer.models.trained().items()
            small = {name: each for name, each in weights if shards.elements(each) < _LARGE}
            self._inherited = _sketches(
                {n: each for n, each in small.items() if each.numel() not in observer.window.drawn}
            )

    def begin(self, optimizer: Optimizer, gradient: Sketches) -> None:
        """Call this once the gradient has been measured, while the tape is paused and still at this step."""
        plan, models = self._observer.plan, self._observer.models
        stock, held = is_stock(optimizer), models.trained(optimizer)
        # A replay gets the ranks' weights next, so it needs no state for an update. torch's own optimizers skip it.
        large = {name: each for name, each in held.items() if stock and shards.elements(each) >= _LARGE}
        if plan.role == "replay":
            self._withheld = [(each, each.grad) for each in large.values()]
            for weight in large.values():
                weight.grad = None
        held = {name: each for name, each in held.items() if name not in large}
        others = {name: each for name, each in models.left_to_others().items() if shards.elements(each) < _LARGE}
        compared = plan.role in ("baseline", "rank", "replay") and self._tape.window < plan.steps
        self._weights, self._optimizer = {**others, **held} if compared else {}, id(optimizer)
        self._event = event = Stepped(self._tape.window, type(optimizer).__name__, stock)
        event.inherited, self._inherited = self._inherited, {}
        if compared:
            event.held, event.left_out, event.settings = list(held), len(large), settings_of([optimizer])
            event.handed = [key for key in event.settings if key in RECIPE]
            event.grouped = _grouped(optimizer, {**held, **large}) if self._tape.window < _GROUPED_STEPS else {}
            if plan.role == "rank":
                self._handover.offer(optimizer, held, gradient)
            elif plan.role == "replay":
                self._handover.take(optimizer, held)
            event.before = _sketches(self._weights)
            if id(optimizer) in self._drawing:
                self._copies = {name: local(each).clone() for name, each in held.items() if each.numel() < _LARGE}
        self._foreign_state = None if stock else foreign_random_state()
        self._observer.inside_step = self._note_operator

    def pause(self) -> None:
        """The step calls its closure, whose passes are no part of the update."""
        self._observer.inside_step = None
        self._handover.give_back()

    def _note_operator(self, kind: str, args: Any, result: Any) -> None:
        event = self._event
        if event is None or not self._tape.listening:
            return
        event.draws |= kind == "random"
        if kind == "collective":
            event.communicates = event.communicates or source_lines.site() or "the optimizer"
            with unwatched():
                event.compresses = event.compresses or any(map(_is_compressed, tensors_in(args, depth=3)[-1:]))
        for tensor in tensors_in(result, depth=1)[:1]:
            if tensor.dtype in (torch.float16, torch.bfloat16) and dtype_name(tensor) not in event.precision:
                event.precision.append(dtype_name(tensor))

    def end(self) -> None:
        self.pause()
        for weight, gradient in self._withheld:
            weight.grad = gradient
        event, self._event, self._withheld = self._event, None, []
        if event is None:
            return
        with self._tape.paused(), unwatched():
            event.draws |= self._foreign_state is not None and self._foreign_state != foreign_random_state()
            event.after = _sketches(self._weights)
            for name, earlier in self._copies.items():
                if not shards.is_split(self._weights[name]):
                    event.moved[name] = float((local(self._weights[name]) - earlier).abs().double().norm().nan_to_num())
                    event.sizes[name] = earlier.numel()
        if event.draws:
            self._drawing.add(self._optimizer)
        self._weights, self._copies = {}, {}
        self._observer.channel.send(event)
