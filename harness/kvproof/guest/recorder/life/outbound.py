"""Keeps a long run from uploading what it saves or finds, which may stem from weights that kvproof has spoilt."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Callable
from typing import Any

from kvproof.guest.protocol.script import Plan

from ..changes import note_change
from ..patching import after_import, wrap


class Outbound:
    """It holds back Python's sockets. gloo's are compiled code, and so are not affected."""

    def __init__(self, plan: Plan) -> None:
        self._own, self._closed = (plan.contact.address, plan.contact.port), False
        wrap(socket.socket, "connect", self._connect)
        for name in ("send", "sendall", "sendfile", "sendmsg"):
            wrap(socket.socket, name, self._send, needed_by=())
        after_import("ssl", lambda ssl: wrap(ssl, "SSLSocket.send", self._send))

    def close(self) -> None:
        self._closed = True

    def _connect(self, original: Callable[..., Any], line: socket.socket, address: Any) -> Any:
        if self._closed:
            self._refuse_strangers(line, address)
        return original(line, address)

    def _send(self, original: Callable[..., Any], line: socket.socket, *args: Any, **kwargs: Any) -> Any:
        if self._closed:
            peer = self._own
            with contextlib.suppress(OSError):
                peer = line.getpeername()
            self._refuse_strangers(line, peer)
        return original(line, *args, **kwargs)

    def _refuse_strangers(self, line: socket.socket, address: Any) -> None:
        if line.family in (socket.AF_INET, socket.AF_INET6) and tuple(address[:2]) != self._own:
            note_change("in the long runs, the network was closed from the first save or evaluation on", may_crash=True)
            raise OSError(errno.ENETUNREACH, "kvproof has closed the network for this run")
