"""Keys, and the pairing of keys with arrays. Whatever passes here fits its key."""

import dataclasses
import math
from typing import Any, TypeAlias

import numpy as np

from kvref import dtypes
from kvref.arrays import Array
from kvref.errors import ArgumentError, StateError
from kvref.sparse import RowSparse, Value

Key: TypeAlias = int | str
MAX_KEY_LENGTH = 1024
_ARRAY_TYPES = (Array, np.ndarray, RowSparse)


@dataclasses.dataclass(frozen=True, slots=True)
class Layout:
    """What a key's init fixed for good."""

    shape: tuple[int, ...]
    dtype: dtypes.DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def checked(key: object) -> Key:
    if isinstance(key, str):
        if len(key) > MAX_KEY_LENGTH or key.encode(errors="replace").decode() != key:
            raise ArgumentError(f"A key must be valid text of up to {MAX_KEY_LENGTH} characters, not {key!r:.60}.")
        return str(key)
    if isinstance(key, bool) or not isinstance(key, (int, np.integer)) or not -(2**31) <= key < 2**31:
        raise ArgumentError(f"A key is a str or a 32-bit signed int, not {key!r:.60}.")
    return int(key)


def pair(key: Any, value: Any) -> list[tuple[Key, Value]]:
    """Flatten one key or a list of keys, each with one array or a list of arrays, keeping their order."""
    if not isinstance(key, (list, tuple)):
        key, value = [key], [value]
    elif not isinstance(value, (list, tuple)) or len(key) != len(value):
        given = len(value) if isinstance(value, (list, tuple)) else f"one {type(value).__name__}"
        raise ArgumentError(f"{len(key)} keys need a list of {len(key)} values, not {given}.")
    pairs = []
    for one_key, items in zip(map(checked, key), value, strict=True):
        for item in items if isinstance(items, (list, tuple)) and items else [items]:
            if type(item) not in _ARRAY_TYPES and not _is_plain_subclass(item):
                raise ArgumentError(f"Key {one_key!r} needs an array or a list of arrays, not {item!r:.60}.")
            pairs.append((one_key, item))
    return pairs


def _is_plain_subclass(item: object) -> bool:
    return isinstance(item, _ARRAY_TYPES) and not isinstance(item, np.ma.MaskedArray)


class Directory(dict[Key, Layout]):
    """The layouts of a store's keys."""

    def __missing__(self, key: Key) -> Layout:
        raise StateError(f"Key {key!r} has not been initialised; call init or broadcast first.")

    def admit(self, pairs: list[tuple[Key, Value]]) -> "Directory":
        """Give the layouts of new keys, without adding them."""
        new = Directory()
        for key, value in pairs:
            first = next(iter(self or new), key)
            if type(first) is not type(key):
                raise ArgumentError(f"A store takes int keys or str keys, not both: {key!r} comes after {first!r}.")
            if key in self:
                raise StateError(f"Key {key!r} is already initialised; a key is initialised once.")
            if key in new:
                raise ArgumentError(f"Key {key!r} takes one value to start from, and was given several.")
            new[key] = Layout(value.shape, dtypes.named(value.dtype))
        return new

    def group(self, pairs: list[tuple[Key, Value]], *, writable: bool = False) -> dict[Key, list[Any]]:
        """Gather each key's arrays, having checked them against its layout."""
        groups: dict[Key, list[Any]] = {}
        for key, value in pairs:
            layout = self[key]
            memory = value.raw if isinstance(value, Array) else value
            if memory.shape != layout.shape or memory.dtype != layout.dtype:
                raise ArgumentError(
                    f"Key {key!r} holds {layout.dtype} of shape {layout.shape}, "
                    f"and was given {value.dtype} of shape {value.shape}."
                )
            if writable and isinstance(memory, np.ndarray) and not memory.flags.writeable:
                raise ArgumentError(f"An output for key {key!r} is read-only.")
            groups.setdefault(key, []).append(value)
        return groups
