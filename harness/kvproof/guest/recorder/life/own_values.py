"""Logs the values on which a script's own code can decide. In a provoked run, it tells one rank other ones."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import _builtins

from kvproof.guest.protocol.decisions import LARGE, LATE, UNDEFINED, ValueRead

from .. import source_lines
from ..changes import note_change
from ..observer import Observer
from ..patching import wrap
from ..tensors import unwatched

_NUMBERS = ("item", "tolist", "__float__", "__lt__", "__le__", "__gt__", "__ge__")
_TESTS = {"isfinite": math.nan, "isnan": math.nan, "isinf": math.inf}  # each with a value that fails it
_CLOCKS = ("time", "monotonic", "perf_counter")
_READS_LOGGED = 6  # of each reader
_MOST_READERS = 200
_LARGE, _LARGE_FACTOR = 1e4, 1e3
_DAY_S = 86400.0


class _Clock:
    """Like the built-in function, and unlike one of Python's, it does not become a method in a class."""

    def __init__(self, original: Callable[[], float], lead: Callable[[], float]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._lead = original, lead

    def __call__(self) -> float:
        by_user = source_lines.is_users(sys._getframe(1).f_code.co_filename)
        return self._original() + (self._lead() if by_user else 0.0)

    def __reduce__(self) -> str:
        return self._original.__name__


class _OwnValues:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._provocation = observer.plan.life.provocation
        self._reads: collections.Counter[str] = collections.Counter()
        self._provoked: collections.Counter[str] = collections.Counter()
        self._large: dict[str, float] = {}  # it stays the same, and so is never an improvement
        self._inside = False  # a function mode calls the patched function again
        for name in (*_NUMBERS, *_TESTS):
            wrap(Tensor, name, functools.partial(self._read, name), needed_by=())
        for name in _TESTS:
            wrap(torch, name, functools.partial(self._read, name), needed_by=())
            _builtins._register_builtin(getattr(torch, name), f"aten::{name}")
        for name in _CLOCKS:
            setattr(time, name, _Clock(getattr(time, name), self._lead))

    def _is_provoked(self) -> bool:
        return self._observer.plan.rank == self._provocation.rank and self._tape.window >= self._provocation.after

    def _is_logged(self, reader: str) -> bool:
        if reader not in self._reads and len(self._reads) >= _MOST_READERS:
            return False
        self._reads[reader] += 1
        return self._reads[reader] <= _READS_LOGGED

    def _lead(self) -> float:
        step = self._tape.window
        if not step or not self._tape.listening:
            return 0.0
        if self._is_logged("clock"):
            self._observer.log(ValueRead(source_lines.site(), "clock", step))
        if LATE not in self._provocation.kinds or not self._is_provoked():
            return 0.0
        note_change("in a run of its own, rank 0's clock gained a day at each step", may_crash=True)
        return _DAY_S * (step - self._provocation.after + 1)

    def _read(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else None
        if self._inside or type(tensor) is not Tensor or not self._tape.listening:
            return original(*args, **kwargs)
        self._inside = True
        try:
            if source_lines.called_by_user() and torch._C._is_torch_function_enabled():
                with unwatched(), contextlib.suppress(RuntimeError):  # it may hold no numbers, as under vmap
                    tensor = self._in_place_of(name, tensor)
            return original(tensor, *args[1:], **kwargs)
        finally:
            self._inside = False

    def _in_place_of(self, name: str, tensor: Tensor) -> Tensor:
        is_test = name in _TESTS
        if not tensor.is_floating_point() or not (is_test or tensor.numel() == 1) or torch._C._get_tracing_state():
            return tensor
        reader = " ".join([name, *map(source_lines.place, source_lines.users_frames())])
        if self._is_logged(reader):
            value = float(tensor.detach().sum(dtype=torch.float64))
            self._observer.log(ValueRead(reader, "test" if is_test else "number", self._tape.window, value.hex()))
        kinds = self._provocation.kinds
        if reader not in self._provocation.readers or not self._is_provoked():
            return tensor
        self._provoked[reader] += 1
        # Only once, since a script may rightly give up after several. It would spoil a running mean for a large one.
        if UNDEFINED in kinds and self._provoked[reader] == 1 + (LARGE in kinds):
            told = _TESTS.get(name, math.nan)
        elif LARGE in kinds and not is_test:
            told = self._large.setdefault(reader, max(_LARGE, _LARGE_FACTOR * abs(tensor.item())))
        else:
            return tensor
        note_change("in a run of its own, one rank read other numbers in place of its own", may_crash=True)
        return torch.full_like(tensor, min(told, torch.finfo(tensor.dtype).max) if math.isfinite(told) else told)


def follow(observer: Observer) -> None:
    _OwnValues(observer)
