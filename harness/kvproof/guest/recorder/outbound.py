"""Stops a script that kvproof has taken beyond `--steps` where it would upload something, or start a program.

The weights are then those of a few steps, or ones that kvproof has spoilt, and the program may be `sbatch`.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from kvproof.guest.protocol.script import Ending, Occurrence

from . import source_lines
from .changes import note_change
from .endings import Endings
from .observer import Observer
from .patching import after_import, wrap

_DOWNLOADS = (b"GET ", b"HEAD ")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn")


class Outbound:
    """It watches Python's sockets. gloo's are compiled code, and so are not affected."""

    def __init__(self, observer: Observer, endings: Endings) -> None:
        self._observer, self._endings = observer, endings
        self._own = (observer.plan.contact.address, observer.plan.contact.port)
        for name in ("send", "sendall", "sendto", "sendfile", "sendmsg"):
            wrap(socket.socket, name, self._send, needed_by=())
        after_import("ssl", lambda ssl: wrap(ssl, "SSLSocket.send", self._send))
        sys.addaudithook(self._audit)

    @property
    def _is_guarded(self) -> bool:
        """A loader may ask a server for its data in any way, and so may the listing of an epoch."""
        plan, tape = self._observer.plan, self._observer.tape
        beyond = tape.window >= (1 if plan.role == "life" or plan.limit_s else plan.steps)
        return beyond and get_worker_info() is None and (tape.listening or not self._is_the_ranks_own_thread)

    @property
    def _is_the_ranks_own_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread() and not self._observer.channel.in_child

    def _send(self, original: Callable[..., Any], line: socket.socket, data: Any, *args: Any, **kwargs: Any) -> Any:
        if line.family in (socket.AF_INET, socket.AF_INET6) and self._is_guarded:
            peer = None
            with contextlib.suppress(OSError):
                peer = line.getpeername()[:2]
            if peer != self._own and not _downloads(data):
                self._stop("send data to a server")
        return original(line, data, *args, **kwargs)

    def _audit(self, event: str, _: object) -> None:
        if event in _STARTS and self._is_guarded and source_lines.is_at_the_users_call():
            self._stop("start a program")

    def _stop(self, what: str) -> None:
        if not self._is_the_ranks_own_thread:
            note_change(f"beyond --steps, its threads and children could not {what}", may_crash=True)
            raise OSError(errno.EPERM, f"kvproof does not let this run {what}")
        site = source_lines.site()
        note_change(f"beyond --steps, it was stopped at {site}, where it would {what}")
        self._endings.before_any_end()
        self._observer.channel.send(Occurrence("held-back", site, self._observer.tape.window, what))
        self._observer.channel.halt(Ending("stopped"))


def _downloads(data: object) -> bool:
    return isinstance(data, (bytes, bytearray, memoryview)) and bytes(data[:8]).startswith(_DOWNLOADS)
