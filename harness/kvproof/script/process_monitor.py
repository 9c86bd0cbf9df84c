"""Follows one process of the recorder through its messages."""

import os
import re
import signal
import time
from pathlib import Path

from kvproof.execution.processes import describe_exit, tail
from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Routine
from kvproof.guest.protocol.script import Beat, Ending, Plan, Progress, note_file
from kvproof.guest.recorder.source_lines import Position, position
from kvproof.script.recording import Trace

_STILL_BEATS = 6  # half a second apart
_STILL_BEATS_TOGETHER = 120
_IDLE_CPU_S = 0.01  # in one beat; polling a store takes less
_FATAL_MAX_BYTES = 1 << 20
# As Python's faulthandler writes them.
_FATAL_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_FATAL_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


class ProcessMonitor:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.rank = rank
        self._plan, self._still, self._progressed = plan, 0, False
        self.trace = Trace()
        self.beat = Beat()
        self.idle = False  # it computed nothing during its last beat
        self.listing = False  # it is reading an epoch to its end
        self.ended = self.has_died = False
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
        return tail(Path(note_file(self._plan, self.rank, "collective")))

    def unblock(self) -> None:
        self._still = 0

    def has_progressed(self) -> bool:
        """Say whether a message has shown progress since the last call."""
        progressed, self._progressed = self._progressed, False
        return progressed

    def take(self, message: Message) -> None:
        if isinstance(message, Beat):
            self._take_beat(message)
        elif not self.ended and isinstance(message, Routine):
            self.trace.add(message)
        elif not self.ended:
            self.progress_at, self._still, self._progressed = time.monotonic(), 0, True
            self.listing = isinstance(message, Progress)
            if not self.listing:
                self.trace.add(message)
                self.ended = isinstance(message, Ending)

    def _take_beat(self, beat: Beat) -> None:
        self.idle = beat.cpu_s - self.beat.cpu_s < _IDLE_CPU_S and beat.operations == self.beat.operations
        stands = beat.waiting == self.beat.waiting and (beat.waiting or (beat.communicating and self.idle))
        self._still = self._still + 1 if stands else 0
        self.beat = beat

    def give_up(self, how: str) -> None:
        """Record an ending that the process could not report, unless it has ended."""
        if not self.ended:
            self.trace.add(Ending(how, "", "", *self._last_position()))
            self.ended = True

    def died(self, status: int | None) -> None:
        """The process has gone without an ending. Only its parent learns its status, and that may be the script."""
        self.has_died = not self.ended
        first_line = self._fatal().partition("\n")[0]
        if status is None:
            status = next((128 + number for name, number in _FATAL_SIGNALS.items() if name in first_line), None)
        if status == 0:
            return self.give_up("vanished")
        error = (
            "the process was killed, or exited at once" if status is None else f"the process {describe_exit(status)}"
        )
        killer = next((each.name for each in signal.Signals if 128 + each == status), "")
        self.take(Ending("crashed", error, "", *self._last_position(), signal=killer))

    def _fatal(self) -> str:
        return tail(Path(note_file(self._plan, self.rank, "fatal")), max_bytes=_FATAL_MAX_BYTES)

    def _last_position(self) -> Position:
        """A fatal signal leaves each thread's stack, the main one's last. Else the last beat has to do."""
        if stacks := [found for block in self._fatal().split("\n\n") if (found := _FATAL_FRAME.findall(block))]:
            beside = os.path.join(os.path.dirname(self._plan.script), "")
            return position([(file.removeprefix(beside), int(line), name) for file, line, name in stacks[-1][::-1]])
        return Position(self.beat.stack, self.beat.site, self.beat.communicating)
