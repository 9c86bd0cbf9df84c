"""Logs what a rank draws at random for each step, and what its loaders and their workers draw for each batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.draws import Draws, StepDraws

from . import generators, source_lines
from .draw_uses import DrawUses, operands, short_digest
from .observer import Observer

_MOST_LINES = 48  # in a step or a batch
_MOST_STATES = 32  # of one line, in a batch
_MOST_STEPS = 64
_MOST_LIFTS = 3  # tensors made from Python's or numpy's values, that may stem from the draw before
_PERMUTATIONS = ("randperm", "shuffle", "permutation")
_OF_DATA = ("multinomial", "bernoulli", "normal", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet")


class Fetch(threading.local):
    """The draws for the batch that this thread is making, by line."""

    lines: dict[tuple[str, str], Draws] | None = None
    for_batch = False

    @contextlib.contextmanager
    def recording(self, *, for_batch: bool) -> Iterator[dict[tuple[str, str], Draws]]:
        outer = self.lines, self.for_batch
        self.lines, self.for_batch = {}, for_batch
        try:
            yield self.lines
        finally:
            self.lines, self.for_batch = outer


fetch = Fetch()


@functools.lru_cache(maxsize=None)
def _name(operator: Any) -> str:
    return str(operator).partition(".")[2].partition(".")[0]


def _count(line: Draws, values: Any) -> None:
    if isinstance(values, Tensor):
        size, line.fractions = values.numel(), values.is_floating_point()
    elif hasattr(values, "dtype") and hasattr(values, "size"):
        size, line.fractions = int(values.size), getattr(values.dtype, "kind", "") == "f"
    else:
        several = isinstance(values, list) and not line.place.endswith(" choice")
        size, line.fractions = len(values) if several else 1, isinstance(values, float)
    line.count += 1
    line.numbers += size


class RandomDraws:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._watching = observer.plan.role == "rank" and observer.plan.listing_s > 0
        self._uses = DrawUses()
        self._numbers = itertools.count()
        self._lines: dict[tuple[str, str], Draws] = {}  # of this step
        self._unlifted: dict[int, tuple[int, ...]] = {}  # the shapes of Python's and numpy's latest draws
        self._lifts = 0
        if self._watching:
            generators.watch(self._draw_outside_torch)
            observer.before_update.append(self._report)

    @property
    def _in_step(self) -> bool:
        return self._observer.active and self._tape.window < _MOST_STEPS

    def _line(self, name: str, identity: generators.Identity) -> Draws | None:
        """Note a draw that is about to be made."""
        lines = self._lines if fetch.lines is None else fetch.lines
        frame = next(source_lines.frames())
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch._dynamo", "torch._compile")):
            frame = next(source_lines.frames(frame.f_back))  # torch wraps the recorder's modes
        key = source_lines.site(), f"{source_lines.place(frame)} {name}"
        if key not in lines and len(lines) < _MOST_LINES:
            module = frame.f_globals.get("__name__", "")
            lines[key] = Draws(
                *key,
                normal=any(word in name for word in ("randn", "normal", "gauss")),
                permutation=name in _PERMUTATIONS,
                by_library=not source_lines.is_users(frame.f_code.co_filename),
                for_batch=fetch.for_batch,
                dropout="dropout" in name or (module == "torch.nn.functional" and "dropout" in frame.f_code.co_name),
                in_model=bool(self._observer.model_depth),
            )
        line = lines.get(key)
        if line and len(line.states) < (1 if fetch.lines is None else _MOST_STATES):
            state, seed = identity()
            line.states.append(state)
            line.seeds.append(seed)
        return line

    def _follow(self, line: Draws) -> int:
        number = next(self._numbers)
        self._uses.followed[number] = line
        return number

    def _draw_outside_torch(self, name: str, identity: generators.Identity, call: Callable[[], Any]) -> Any:
        in_step = fetch.lines is None and self._in_step and not self._observer.in_backward
        line = self._line(name, identity) if in_step or fetch.lines is not None else None
        values = call()
        if line:
            _count(line, values)
            if in_step and line.count == 1:
                self._unlifted[self._follow(line)], self._lifts = tuple(getattr(values, "shape", ())), 0
        return values

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], *, draws: bool) -> Any:
        """Call a torch operator."""
        if not self._watching or not (draws or self._uses.followed):
            return operator(*args, **kwargs)
        if fetch.lines is not None:
            return self._draw(operator, args, kwargs)[0] if draws else operator(*args, **kwargs)
        if not self._in_step:
            return operator(*args, **kwargs)
        if self._observer.in_backward or torch._C._current_graph_task_id() >= 0:
            with torch._C.DisableTorchFunction():
                self._uses.note_backward(args)
            return operator(*args, **kwargs)
        if draws:
            return self._draw_in_step(operator, args, kwargs)
        name = _name(operator).rstrip("_")
        result = self._uses.run(name, operator, args, kwargs, in_model=bool(self._observer.model_depth))
        if name == "lift_fresh" and self._unlifted:
            with torch._C.DisableTorchFunction():
                self._lift(result)
        return result

    def _draw(self, operator: Any, args: Any, kwargs: dict[str, Any], call: Any = None) -> tuple[Any, Draws | None]:
        with torch._C.DisableTorchFunction():
            line = self._line(_name(operator), lambda: generators.of_operator(args, kwargs))
        result = call() if call else operator(*args, **kwargs)
        if line:
            with torch._C.DisableTorchFunction():
                _count(line, next(iter(operands([result])), None))
        return result, line

    def _draw_in_step(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_model = _name(operator), bool(self._observer.model_depth)
        call = functools.partial(self._uses.run, name, operator, args, kwargs, in_model=in_model)
        result, line = self._draw(operator, args, kwargs, call)
        with torch._C.DisableTorchFunction():
            for drawn in operands([result])[:1]:
                if line and line.count == 1 and drawn.numel() > 1:
                    self._uses.mark(drawn, frozenset([self._follow(line)]))
                    line.rows = len(drawn)
                    picks_rows = name == "multinomial" and drawn.dim() == 1
                    line.blended = short_digest(drawn) if name in _OF_DATA and operands(args) and not picks_rows else 0
        return result

    def _lift(self, tensor: Tensor) -> None:
        """What numpy computes is not seen, so the next tensors that are made from outside may hold its draws."""
        if tensor.numel() > 1:
            self._uses.mark(tensor, frozenset(self._unlifted))
            for number, shape in self._unlifted.items():
                line = self._uses.followed[number]
                if len(shape) > 1 and shape == tuple(tensor.shape) and line.fractions and not line.blended:
                    line.blended, line.rows = short_digest(tensor), len(tensor)
                line.cut |= tensor.numel() < line.numbers
            self._lifts += 1
            if self._lifts == _MOST_LIFTS:
                self._unlifted = {}

    def _report(self, _: object) -> None:
        """A draw that has not reached a backward pass may have been made ahead, so it gets one more step."""
        if self._tape.window >= _MOST_STEPS:
            return
        own, followed = list(self._lines.values()), self._uses.followed
        coins = [each for each in own if not each.trains and each.numbers == each.count]
        trained = [each for each in followed.values() if each.trains]
        self._observer.channel.send(StepDraws(torch.initial_seed(), [*trained, *coins]))
        waiting = {id(each) for each in own if not each.trains and each.numbers > each.count}
        self._uses.keep({number for number, each in followed.items() if id(each) in waiting})
        self._lines, self._unlifted = {}, {}
