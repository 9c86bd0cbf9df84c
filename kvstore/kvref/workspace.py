"""Scratch memory under a cap."""

import threading
import weakref
from typing import Self

from kvref import arguments, arrays, dtypes
from kvref.arrays import Dense
from kvref.errors import WorkspaceError
from kvref.placement import HOST, Device
from kvref.settings import MEGABYTE

_BYTE = dtypes.named("uint8")


class Workspace:
    """Lends scratch memory, never more than `limit_bytes` at a time over all devices."""

    def __init__(self, limit_mb: float) -> None:
        self.limit_bytes = int(limit_mb * MEGABYTE)
        self.used_bytes = 0
        self.peak_bytes = 0
        self._lock = threading.RLock()

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes

    def reserve(self, nbytes: int, *, device: Device = HOST) -> "Reservation":
        """Lend `nbytes` until the reservation is released or dropped, or raise `WorkspaceError` at once."""
        nbytes = arguments.integer("nbytes", nbytes)
        with self._lock:
            if nbytes > self.free_bytes:
                raise WorkspaceError(
                    f"{nbytes} bytes of scratch memory were asked for, and {self.free_bytes} are free. "
                    f"Raise workspace_limit_mb, which is {self.limit_bytes / MEGABYTE:g}."
                )
            reservation = Reservation(self, arrays.empty((nbytes,), _BYTE, device))
            self.used_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return reservation

    def _take_back(self, nbytes: int) -> None:
        with self._lock:
            self.used_bytes -= nbytes


class Reservation:
    """Lent memory, as the bytes of `buffer`. A context manager that releases it."""

    def __init__(self, workspace: Workspace, buffer: Dense) -> None:
        self.buffer = buffer
        self._give_back = weakref.finalize(self, workspace._take_back, len(buffer))

    def release(self) -> None:
        self.buffer = arrays.empty((0,), _BYTE, HOST)
        self._give_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
