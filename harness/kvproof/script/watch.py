"""Follows one process of the recorder through its messages."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvproof.execution.processes import describe_exit, tail
from kvproof.script.recording import Ending, Epoch, Event, Gap, Step, Trace

_STILL_BEATS = 6  # half a second apart
_STILL_BEATS_TOGETHER = 120
_IDLE_CPU_S = 0.01  # in one beat; polling a store takes less


class _Message(msgspec.Struct):
    kind: str


class _Start(msgspec.Struct):
    python: str
    packages: dict[str, str]


class _Death(msgspec.Struct):
    status: int


class Beat(msgspec.Struct):
    stack: list[str] = []
    site: str = ""
    communicating: bool = False
    waiting: bool = False  # for the tape
    cpu_s: float = 0.0
    operations: int = 0


class Watch:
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
            kind = msgspec.json.decode(content, type=_Message).kind
            if kind == "beat":
                self._take_beat(msgspec.json.decode(content, type=Beat))
            elif not self.ended:
                self.progress_at, self._still = time.monotonic(), 0
                self._take(kind, content)
        return self.progress_at != before

    def _take_beat(self, beat: Beat) -> None:
        idle = beat.cpu_s - self.beat.cpu_s < _IDLE_CPU_S and beat.operations == self.beat.operations
        stands = beat.waiting == self.beat.waiting and (beat.waiting or (beat.communicating and idle))
        self._still = self._still + 1 if stands else 0
        self.beat = beat

    def _take(self, kind: str, content: bytes) -> None:
        """A message of the kind "progress" only shows that a listing goes on."""
        trace = self.trace
        if kind == "step":
            trace.steps.append(msgspec.json.decode(content, type=Step))
        elif kind == "epoch":
            trace.epochs.append(msgspec.json.decode(content, type=Epoch))
        elif kind == "event":
            trace.events.append(msgspec.json.decode(content, type=Event))
        elif kind == "gap":
            trace.gaps.append(msgspec.json.decode(content, type=Gap))
        elif kind == "start":
            start = msgspec.json.decode(content, type=_Start)
            trace.python, trace.packages = start.python, start.packages
        elif kind == "end":
            trace.ending, self.ended = msgspec.json.decode(content, type=Ending), True
        elif kind == "died":
            if status := msgspec.json.decode(content, type=_Death).status:
                self.give_up("crashed", error=f"the process {describe_exit(status)}")
            self.give_up("vanished")

    def give_up(self, how: str, *, error: str = "") -> None:
        """Record an ending that the process could not report, unless it has ended."""
        if not self.ended:
            self.trace.ending = Ending(
                how=how, error=error, stack=self.beat.stack, site=self.beat.site, communicating=self.beat.communicating
            )
            self.ended = True

    def finish(self) -> Trace:
        self.trace.output = tail(self._folder / f"{self._name}.log")
        self.trace.last_collective = self.last_collective
        for mark in sorted((self._folder / "inbox").glob(f"{self._name}.mark.*")):
            self.trace.events.append(Event(what=mark.suffix[1:], site=tail(mark)))
        return self.trace
