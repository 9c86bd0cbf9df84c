"""Notices that a script has set a number on its dataset, such as the epoch, which persistent workers never get."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

_MOST_WRAPPERS = 4  # such as a Subset
_at_start: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], int]] = weakref.WeakKeyDictionary()  # by loader


def _numbers(loader: Any) -> dict[tuple[int, str], int]:
    found, holder = {}, loader.dataset
    for depth in range(_MOST_WRAPPERS):
        attributes = getattr(holder, "__dict__", {})
        found.update({(depth, name): value for name, value in attributes.items() if type(value) is int})
        holder = attributes.get("dataset")
    return found


def are_stale(loader: Any) -> bool:
    """Call this at the start of each pass over a loader."""
    if not (loader.num_workers and loader.persistent_workers):
        return False
    now = _numbers(loader)
    return any(now.get(key) != value for key, value in _at_start.setdefault(loader, now).items())


@contextlib.contextmanager
def own_reading(loader: Any) -> Iterator[None]:
    """Leave out whatever the recorder changes by reading the dataset, such as a count of reads."""
    before = _numbers(loader)
    yield
    for key, _ in before.items() - _numbers(loader).items():
        _at_start.get(loader, {}).pop(key, None)
