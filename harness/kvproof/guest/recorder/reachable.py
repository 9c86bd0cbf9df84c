"""Walks the values that the script's frames can reach. It runs none of the script's code: no property, no iterator."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import logging
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from . import flat, source_lines
from .weights import is_wrapper

_DEPTH = 6
_MOST_VALUES = 20_000
_MOST_ITEMS = 4096  # of one container
_MOST_NUMBERS = 64  # a longer list of plain values is a history, or data
_PLAIN = (str, bytes, int, float, type(None))
_CLOSED = (type, types.ModuleType, logging.Logger, DataLoader, Dataset, Sampler, Tensor)
_TORCHS_OWN = frozenset([*vars(Module()), "state", "param_groups", "defaults"])


class Found(NamedTuple):
    path: str  # as the script would write it, such as "trainer.ema.shadow"
    value: Any
    holder: Any  # the dict, list, tuple or frame that has it under `key`
    key: Any
    owner: Any  # the nearest object on the path that is no container, or None
    parent: Found | None = None


@functools.lru_cache(maxsize=None)
def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ in ("__main__", "__mp_main__") or (isinstance(file, str) and source_lines.is_users(file))


def _attributes(value: object) -> dict[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        return attributes if type(attributes) is dict else {}
    return {}


def _items(found: Found) -> Iterator[Found]:
    path, value, kind = found.path, found.value, type(found.value)
    items: list[tuple[Any, Any]] = []
    if issubclass(kind, dict) and dict.__len__(value) <= _MOST_ITEMS:
        items = list(dict.items(value))
    elif kind in (list, tuple) and len(value) <= _MOST_ITEMS:
        items = list(enumerate(value))
    if len(items) <= _MOST_NUMBERS or not issubclass(type(items[0][1]), _PLAIN):
        for position, (key, item) in enumerate(items):
            label = repr(key) if type(key) is str else position  # another key may be an address
            yield Found(f"{path}[{label}]", item, value, key, found.owner, found)


def _below(found: Found) -> Iterator[Found]:
    value, kind = found.value, type(found.value)
    if issubclass(kind, _CLOSED) or (issubclass(kind, Module) and is_wrapper(value)):
        return
    if str(kind.__module__).startswith("deepspeed.") and not issubclass(
        kind, Module
    ):  # it holds each rank's partitions
        return
    if kind is types.FunctionType:
        cells = value.__closure__ if source_lines.is_users(value.__code__.co_filename) else None
        for name, cell in zip(value.__code__.co_freevars, cells or ()):
            with contextlib.suppress(ValueError):  # it is empty
                yield Found(f"{found.path}.{name}", cell.cell_contents, cell, name, None, found)
        return
    yield from _items(found)
    attributes = _attributes(value)
    hidden = _TORCHS_OWN if issubclass(kind, Optimizer) else _TORCHS_OWN - {"state"} if issubclass(kind, Module) else ()
    for name, item in list(attributes.items()):
        if name not in hidden and name not in flat.names_in(value):
            yield Found(f"{found.path}.{name}", item, attributes, name, value, found)


def _variables() -> Iterator[Found]:
    frames = list(source_lines.users_frames())[::-1]
    for position, names in enumerate({id(frame.f_globals): frame.f_globals for frame in frames}.values()):
        prefix = f"{names.get('__name__')}." if position else ""
        for name in sorted(each for each in names if not each.startswith("__")):
            yield Found(prefix + name, names[name], names, name, None)
    for frame in frames:
        names = frame.f_locals
        if names is not frame.f_globals:
            for name in sorted(names):
                yield Found(f"{frame.f_code.co_name}().{name}", names[name], frame, name, None)


def assign(found: Found, value: Any) -> None:
    """Put another value in this one's place, unless that is in a tuple."""
    holder = found.holder
    if isinstance(holder, types.FrameType):
        holder.f_locals[found.key] = value
        if sys.version_info < (3, 13):  # that was a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(holder), ctypes.c_int(0))
    elif isinstance(holder, dict):
        dict.__setitem__(holder, found.key, value)
    elif isinstance(holder, list):
        holder[found.key] = value
    elif not isinstance(holder, tuple):
        holder.cell_contents = value


def walk(modules: Iterable[tuple[str, Module]], *, only: Container[str] | None = None) -> Iterator[Found]:
    """Yield each value by its shortest path, from the attributes of these modules and from the script's variables.

    With `only`, look into nothing but the values at those paths.
    """
    named = [Found(path, module, None, None, None) for path, module in modules]
    seen = {id(found.value) for found in named}
    opened = [found for found in named if only is None or found.path in only]
    level = [below for found in opened for below in _below(found) if not issubclass(type(below.value), _PLAIN[:3])]
    queue = collections.deque((found, 0) for found in [*level, *_variables()])
    left = _MOST_VALUES
    while queue:
        found, depth = queue.popleft()
        if issubclass(type(found.value), _PLAIN):
            yield found
        elif id(found.value) not in seen and not flat.is_replaced(found.value):
            seen.add(id(found.value))
            yield found
            if depth < _DEPTH and left > 0 and (only is None or found.path in only):
                below = [(each, depth + 1) for each in _below(found)]
                left -= len(below)
                queue.extend(below)
