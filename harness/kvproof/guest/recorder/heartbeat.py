"""Tells kvproof twice a second where a process stands, so that it can tell a hang from slow work."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from kvproof.guest.protocol.script import Beat

from . import descendants, source_lines
from .channel import Channel

_INTERVAL_S = 0.5


class Heartbeat:
    def __init__(self, channel: Channel, operations: Callable[[], int]) -> None:
        self._channel, self._operations = channel, operations
        self._pid = 0

    def start(self, *, watch_descendants: bool = False) -> None:
        """Follow the calling thread. A forked child has to start anew."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            threading.Thread(target=self._beat, args=(threading.get_ident(), watch_descendants), daemon=True).start()

    def _beat(self, thread: int, watch_descendants: bool) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            frames = sys._current_frames()
            innermost = frames.get(thread) or frames.get(threading.main_thread().ident or 0)
            walked = traceback.walk_stack(innermost)
            stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked][::-1]
            del frames, innermost, walked  # they would keep the script's tensors alive
            states = descendants.below(self._pid) if watch_descendants else {}
            beat = Beat(
                *source_lines.position(stack),
                waiting=self._channel.waiting,
                cpu_s=time.process_time() - time.thread_time(),  # gloo moves the data on threads of its own
                operations=self._operations(),
                busy_below=[pid for pid, state in states.items() if state in descendants.BUSY],
            )
            self._channel.tell(beat)
