"""One process's line to kvproof. A forked child gets a line of its own, if it has something to say."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from kvproof.guest import channel
from kvproof.guest.protocol import Message
from kvproof.guest.protocol.script import Attached, Ending, Joined, Plan, note_file

_FIRST_POLL_S, _LAST_POLL_S = 0.001, 0.01
_NOTE_BYTES = 400


class Channel:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._forget()
        self.is_first = plan.is_first
        os.register_at_fork(after_in_child=self._leave_parent)

    def _forget(self) -> None:
        self._line: channel.Channel | None = None
        self._lock = threading.Lock()
        self._note = -1
        self.is_first = False  # kvproof started this process itself
        self.waiting = False  # on another process of kvproof's making, and not on the script's own account

    def _leave_parent(self) -> None:
        if self._line:
            os.close(self._line.connection.detach())  # or kvproof would not see the parent's line close
        self._forget()

    @property
    def in_child(self) -> bool:
        """Whether this process is no rank: a loader's worker, a helper, a launcher, or one that has yet to join."""
        return self._note < 0

    def join(self, rank: int, *, for_certain: bool = True) -> None:
        """Speak for this rank from now on."""
        self._note, fatal = (
            os.open(note_file(self._plan, rank, kind), os.O_WRONLY | os.O_CREAT, 0o666)
            for kind in ("collective", "fatal")
        )
        faulthandler.enable(fatal)
        self.tell(Joined(rank, for_certain))

    def send(self, message: Message) -> None:
        """Add to this rank's log. In any other process, do nothing."""
        if not self.in_child:
            self.tell(message)

    def tell(self, message: Message) -> None:
        """Send from any process."""
        with self._lock:
            try:
                if self._line is None:
                    self._line = channel.dial(self._plan.contact, self._plan.run, 0)
                    self._line.queue(Attached(self._plan.name, os.getpid(), self.is_first))
                self._line.send(message)
            except OSError:  # kvproof has ended the run
                os.kill(os.getpid(), signal.SIGKILL)

    def note_collective(self, note: str) -> None:
        """Describe the collective that starts now. It goes to a file, which costs less than a message."""
        if not self.in_child:
            os.pwrite(self._note, note.encode(errors="replace").ljust(_NOTE_BYTES)[:_NOTE_BYTES], 0)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Block. kvproof bounds the wait: it ends a process that waits in vain."""
        self.waiting, pause_s = True, _FIRST_POLL_S
        while not ready():
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LAST_POLL_S)
        self.waiting = False

    def end(self, ending: Ending, *, status: int = 0) -> NoReturn:
        """Report the end of the run, then stay alive, so that a rank left waiting hangs as it would on GPUs.

        A child of the script that is no rank just exits with `status`, for which its parent may be waiting.
        """
        if self.in_child and not self.is_first:
            exit_now(status)
        self.halt(ending)

    def halt(self, last: Message) -> NoReturn:
        """Say one last thing, from any process, and wait to be killed."""
        _flush()
        self.tell(last)
        while True:
            time.sleep(60)


def exit_now(status: int) -> NoReturn:
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
