"""Follows one process of the recorder through its messages."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from kvproof.execution.processes import describe_exit, tail
from kvproof.guest.protocol import Message, lift
from kvproof.guest.protocol.script import Beat, Died, Ending, Occurrence, Progress
from kvproof.script.recording import Trace

_STILL_BEATS = 6  # half a second apart
_STILL_BEATS_TOGETHER = 120
_IDLE_CPU_S = 0.01  # in one beat; polling a store takes less


class ProcessMonitor:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._next = {"process": 0, "server": 0}
        self._still = 0
        self.trace = Trace()
        self.beat = Beat()
        self.ended = False
        self.progress_at = time.monotonic()

    @property
    def blocked(self) -> bool:
        """Whether it has stood in a collective, or at the tape, for several beats in which it computed nothing.

        Beats are counted and seconds are not, so that a busy machine is never taken for a hang.
        """
        return self._still >= _STILL_BEATS

    @property
    def long_blocked(self) -> bool:
        return self._still >= _STILL_BEATS_TOGETHER

    @property
    def last_collective(self) -> str:
        return tail(self._folder / f"{self._name}.collective")

    def unblock(self) -> None:
        self._still = 0

    def _messages(self) -> Iterator[bytes]:
        for sender in self._next:
            while (path := self._folder / "inbox" / f"{self._name}.{sender}.{self._next[sender]:09}.json").exists():
                self._next[sender] += 1
                yield path.read_bytes()
                path.unlink()

    def read(self) -> bool:
        """Take in the new messages. Return whether any of them shows progress."""
        before = self.progress_at
        for content in self._messages():
            message = json.loads(content, object_hook=lift)
            if isinstance(message, Beat):
                self._take_beat(message)
            elif not self.ended:
                self.progress_at, self._still = time.monotonic(), 0
                self._take(message)
        return self.progress_at != before

    def _take_beat(self, beat: Beat) -> None:
        idle = beat.cpu_s - self.beat.cpu_s < _IDLE_CPU_S and beat.operations == self.beat.operations
        stands = beat.waiting == self.beat.waiting and (beat.waiting or (beat.communicating and idle))
        self._still = self._still + 1 if stands else 0
        self.beat = beat

    def _take(self, message: Message) -> None:
        if isinstance(message, Died):
            if message.status:
                self.give_up("crashed", error=f"the process {describe_exit(message.status)}")
            self.give_up("vanished")
        elif not isinstance(message, Progress):
            self.trace.add(message)
            self.ended = isinstance(message, Ending)

    def give_up(self, how: str, *, error: str = "") -> None:
        """Record an ending that the process could not report, unless it has ended."""
        if not self.ended:
            beat = self.beat
            self.trace.add(Ending(how, error, stack=beat.stack, site=beat.site, communicating=beat.communicating))
            self.ended = True

    def finish(self) -> Trace:
        self.trace.output = tail(self._folder / f"{self._name}.log")
        self.trace.last_collective = self.last_collective
        for mark in sorted((self._folder / "inbox").glob(f"{self._name}.mark.*")):
            self.trace.add(Occurrence(what=mark.suffix[1:], site=tail(mark)))
        return self.trace
