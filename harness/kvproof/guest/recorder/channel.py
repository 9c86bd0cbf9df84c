"""Messages to kvproof: one JSON file each, in a folder that kvproof empties as it reads."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from kvproof.guest.protocol import Message, lower
from kvproof.guest.protocol.script import Ending

_POLL_S = 0.01
_NOTE_BYTES = 400


class Channel:
    def __init__(self, folder: Path, name: str, *, sender: str = "process") -> None:
        self._inbox, self._name, self._sender = folder / "inbox", name, sender
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._note = os.open(folder / f"{name}.collective", os.O_WRONLY | os.O_CREAT) if sender == "process" else -1
        self.waiting = False  # on another process of kvproof's making, and not on the script's own account

    @property
    def in_child(self) -> bool:
        """Whether this is a process that the script forked. It never speaks for its parent."""
        return os.getpid() != self._pid

    def send(self, message: Message) -> None:
        if self.in_child:
            return
        text = json.dumps(message, default=lower, ensure_ascii=False)
        with self._lock:
            path = self._inbox / f"{self._name}.{self._sender}.{next(self._numbers):09}"
            path.write_bytes(text.encode(errors="backslashreplace").replace(b"\\udc", b"\\\\udc"))
            os.rename(path, f"{path}.json")

    def mark(self, what: str, site: str) -> None:
        """Leave an event that kvproof finds at the end of the run. This is all that a child may say."""
        (self._inbox / f"{self._name}.mark.{what}").write_bytes(site.encode(errors="replace"))

    def note_collective(self, note: str) -> None:
        """Describe the collective that starts now. It goes to a file, which costs less than a message."""
        os.pwrite(self._note, note.encode(errors="replace").ljust(_NOTE_BYTES)[:_NOTE_BYTES], 0)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Block. kvproof bounds the wait: it ends a process that waits in vain."""
        self.waiting = True
        while not ready():
            time.sleep(_POLL_S)
        self.waiting = False

    def end(self, ending: Ending, *, status: int = 0) -> NoReturn:
        """Report the end of the run, then stay alive, so that a rank left waiting hangs as it would on GPUs.

        A forked child just exits with `status`, for which its parent may be waiting.
        """
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):  # the script may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        if self.in_child:
            os._exit(status)
        self.send(ending)
        while True:
            time.sleep(60)
