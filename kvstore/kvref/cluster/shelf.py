"""The fast path back from a server: it keeps large values in shared memory, and workers copy them from there.

A value that has been lent to an answer never changes, and the server keeps the answer until the worker has seen it.
So a place on the shelf is free exactly when the last reference to its array has gone.
"""

import collections
import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np

from kvref import dtypes
from kvref.cluster.wire import Host

SHELF_BYTES = 2**34  # of addresses; only what is written costs memory
_LEAST_BYTES = 2**17
_STEP_BYTES = max(2**15, mmap.PAGESIZE)
_SPARE_PLACES = 4


class Shelf:
    """The server's side. One thread uses it, though its arrays may be dropped by any."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._end = 0
        self._offsets: dict[int, int] = {}
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._dropped: collections.deque[tuple[int, int]] = collections.deque()

    def empty(self, shape: tuple[int, ...], dtype: dtypes.DType) -> Host:
        """Act as `np.empty`. A small array, or one for which there is no room, is in ordinary memory."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes < _LEAST_BYTES:
            return np.empty(shape, dtype)
        self.tidy()
        place_bytes = -(-size_bytes // _STEP_BYTES) * _STEP_BYTES
        if self._free[place_bytes]:
            offset = self._free[place_bytes].pop()
        elif self._end + place_bytes <= len(self._memory):
            offset, self._end = self._end, self._end + place_bytes
        else:
            return np.empty(shape, dtype)
        array: Host = np.ndarray(shape, dtype, self._memory, offset)
        self._offsets[id(array)] = offset
        weakref.finalize(array, self._drop, id(array), place_bytes)
        return array

    def _drop(self, identity: int, place_bytes: int) -> None:
        # This may run in a forked child, which must leave the memory alone.
        self._dropped.append((self._offsets.pop(identity), place_bytes))

    def tidy(self) -> None:
        """Make the places of dropped arrays free, and give all but a few back to the system."""
        while self._dropped:
            offset, place_bytes = self._dropped.popleft()
            free = self._free[place_bytes]
            free.append(offset)
            if len(free) > _SPARE_PLACES:
                self._memory.madvise(mmap.MADV_REMOVE, free[-_SPARE_PLACES - 1], place_bytes)

    def offsets(self, arrays: Sequence[Host]) -> dict[int, int]:
        """Give, by position, where those flat arrays lie that are the whole of something on the shelf."""
        return {
            position: self._offsets[id(whole)]
            for position, array in enumerate(arrays)
            if id(whole := array.base) in self._offsets and whole is not None and whole.nbytes == array.nbytes
        }
