"""Keeps the memory of a check near what its processes must hold, where the model is large enough for that to matter."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable

from torch import Tensor

_LARGE_BYTES = 1 << 28
_M_MMAP_THRESHOLD = -3  # as glibc numbers it
_RETURNED_BYTES = 1 << 24  # more than a sketch's chunk takes


def is_large(weights: Iterable[Tensor]) -> bool:
    return sum(weight.numel() * weight.element_size() for weight in weights) > _LARGE_BYTES


def return_freed_blocks() -> None:
    """glibc would keep freed gradients for later, in every process at once. Asking for them anew costs some time."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _RETURNED_BYTES)
