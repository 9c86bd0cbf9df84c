"""The fast path between a worker and a server on one host: arrays pass through a few slots of shared memory.

Request number n and its answer use slot n mod `WINDOW`, so the window that bounds the messages in flight also says
who may touch a slot. The memory has no name and needs no /dev/shm, so nothing is left behind by a killed job.
"""

import fcntl
import mmap
import os
from collections.abc import Sequence

import numpy as np

from kvref.cluster.sequence import WINDOW
from kvref.cluster.shelf import SHELF_BYTES, Shelf
from kvref.cluster.wire import Answer, ArraySpec, Host, Malformed, Offer, dtype_named

SLOT_BYTES = 5 * 2**20
_ALIGNMENT_BYTES = 64
_TOKEN_BYTES = 32


def _padded(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class Slots:
    """One worker's slots, and its server's shelf if it has one. Memory is released with the last array in it."""

    def __init__(self, memory: mmap.mmap, shelf_memory: mmap.mmap | None = None) -> None:
        self._memory, self._shelf_memory = memory, shelf_memory

    def write(self, sequence: int, arrays: Sequence[Host]) -> bool:
        """Copy flat arrays into a slot. Return False, with the slot unchanged, if they do not fit."""
        sizes_bytes = [_padded(array.nbytes) for array in arrays]
        if sum(sizes_bytes) > SLOT_BYTES:
            return False
        offset = sequence % WINDOW * SLOT_BYTES
        for array, size_bytes in zip(arrays, sizes_bytes, strict=True):
            np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
            offset += size_bytes
        return True

    def read(self, sequence: int, specs: Sequence[ArraySpec]) -> list[Host]:
        """Return views of a slot, valid until the other side's turn to write it."""
        offset = sequence % WINDOW * SLOT_BYTES
        end = offset + SLOT_BYTES
        arrays: list[Host] = []
        for name, size in specs:
            dtype = dtype_named(name)
            following = offset + _padded(size * dtype.itemsize)
            if following > end:
                raise Malformed(f"its arrays do not fit in a slot of {SLOT_BYTES} bytes")
            arrays.append(np.ndarray(size, dtype, self._memory, offset))
            offset = following
        return arrays

    def write_answer(self, answer: Answer, arrays: Sequence[Host], shelf: Shelf | None) -> None:
        """Copy in those arrays that are not on the shelf, if they fit, and have the answer say where all are."""
        offsets = shelf.offsets(arrays) if shelf else {}
        others = [array for position, array in enumerate(arrays) if position not in offsets] if offsets else arrays
        if self.write(answer.sequence, others):
            answer.in_slot, answer.on_shelf = True, offsets

    def read_answer(self, answer: Answer) -> list[Host]:
        offsets = answer.on_shelf
        if not offsets:
            return self.read(answer.sequence, answer.arrays)
        others = iter(self.read(answer.sequence, [s for place, s in enumerate(answer.arrays) if place not in offsets]))
        return [
            np.ndarray(size, dtype_named(name), self._shelf_memory, offsets[place])
            if place in offsets
            else next(others)
            for place, (name, size) in enumerate(answer.arrays)
        ]


def _mapped(descriptor: int, size_bytes: int, access: int) -> mmap.mmap:
    memory = mmap.mmap(descriptor, size_bytes, access=access)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


def _create(size_bytes: int) -> tuple[mmap.mmap, Offer] | None:
    if not hasattr(os, "memfd_create"):
        return None
    try:
        descriptor = os.memfd_create("kvref", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError:
        return None
    try:
        token = os.urandom(_TOKEN_BYTES)
        os.pwrite(descriptor, token, size_bytes)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # or a read could SIGBUS
        return _mapped(descriptor, size_bytes, mmap.ACCESS_WRITE), Offer(os.getpid(), descriptor, token)
    except (OSError, OverflowError):
        os.close(descriptor)
        return None


def create() -> tuple[Slots, Offer] | tuple[None, None]:
    """Make a worker's slots, on the server, if this system can. The caller closes the offer's descriptor."""
    made = _create(WINDOW * SLOT_BYTES)
    return (Slots(made[0]), made[1]) if made else (None, None)


def create_shelf() -> tuple[Shelf, Offer] | tuple[None, None]:
    """As `create`, for the shelf that all workers read."""
    made = _create(SHELF_BYTES)
    return (Shelf(made[0]), made[1]) if made else (None, None)


def _open(offer: Offer, size_bytes: int, access: int) -> mmap.mmap:
    path = f"/proc/{offer.process}/fd/{offer.descriptor}"
    # On another host that path is some other file, which must not be opened at all.
    if os.readlink(path).startswith("/memfd:kvref"):
        with open(path, "rb" if access == mmap.ACCESS_READ else "r+b", buffering=0) as file:
            if os.pread(file.fileno(), _TOKEN_BYTES, size_bytes) == offer.token:
                return _mapped(file.fileno(), size_bytes, access)
    raise FileNotFoundError(path)


def attach(slots: Offer, shelf: Offer | None) -> Slots | None:
    """Map a server's memory, on a worker. None on another host, or as another user: TCP is used then."""
    try:
        memory = _open(slots, WINDOW * SLOT_BYTES, mmap.ACCESS_WRITE)
        return Slots(memory, None if shelf is None else _open(shelf, SHELF_BYTES, mmap.ACCESS_READ))
    except (OSError, ValueError, OverflowError):
        return None
