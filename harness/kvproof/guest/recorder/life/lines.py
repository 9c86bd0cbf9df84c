"""Reports which lines of its own code a rank runs, in a run that is to show where the ranks part."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from kvproof.guest.protocol.decisions import LinesRun

from .. import collectives, source_lines
from ..observer import Observer

_MOST_LINES = 400_000
_MOST_HELD_LINES = 20_000
_MOST_LINES_OF_A_CALL = 60  # a longer one is left out, unless it leads to a collective or a step


class _Tracer:
    def __init__(self, observer: Observer, after: int) -> None:
        self._observer, self._after = observer, after
        self._thread = threading.get_ident()
        self._sites: list[str] = []
        self._depths: list[int] = []
        self._sent = 0
        self._calls: list[tuple[FrameType, int]] = []  # under way, each with the number of lines before it
        self._started = False
        collectives.watch(lambda *_: self._send())
        observer.before_update.append(self._at_step)
        if not after:
            self._start()

    def _start(self) -> None:
        self._started, self._thread = True, threading.get_ident()
        self._calls = [(frame, -1) for frame in source_lines.users_frames()][::-1]
        for frame, _ in self._calls:
            frame.f_trace = self._inside
        sys.settrace(self._at_call)

    def _at_step(self, _: object) -> None:
        self._send()
        if not self._started and self._observer.tape.window + 1 >= self._after:
            self._start()

    def _send(self) -> None:
        if self._sites and threading.get_ident() == self._thread:
            self._observer.channel.send(LinesRun(self._sites, self._depths))
            self._sent += len(self._sites)
            self._sites, self._depths = [], []

    def _at_call(self, frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        if self._sent > _MOST_LINES:
            sys.settrace(None)
        elif source_lines.is_users(file):
            self._calls.append((frame, self._sent + len(self._sites)))
            return self._inside
        elif "torch/distributed/" in file and self._calls and frame.f_back is self._calls[-1][0]:
            self._send()  # it may wait there for ever, in something that is no operator
        return None

    def _inside(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._note(frame)
        elif event == "return" and self._calls and self._calls[-1][0] is frame:
            first = self._calls.pop()[1] - self._sent
            if 0 <= first < len(self._sites) - _MOST_LINES_OF_A_CALL:
                del self._sites[first:], self._depths[first:]
            if self._calls:
                self._note(self._calls[-1][0])
            if first < 0:  # it has communicated or stepped, so the rank may end with it
                self._send()
        return self._inside

    def _note(self, frame: FrameType) -> None:
        if frame.f_lineno and not self._observer.channel.in_child:
            self._sites.append(source_lines.place(frame))
            self._depths.append(len(self._calls))
            if len(self._sites) >= _MOST_HELD_LINES:
                self._send()


def follow(observer: Observer) -> None:
    if observer.plan.life.traced_from is not None:
        _Tracer(observer, observer.plan.life.traced_from)
