"""Shows which run is under way, and how far it is."""

import shutil
import time
from typing import Self, TextIO

_TERMINAL_INTERVAL_S = 0.2
_LOG_INTERVAL_S = 10.0
_CLEAR = "\r\x1b[K"


class Progress:
    """Rewrites one line of a terminal. A log gets a line for each run, and another every ten seconds."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream, self._rewrites = stream, stream is not None and stream.isatty()
        self._run, self._began_at, self._shown_at = "", time.monotonic(), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._rewrites:
            print(_CLEAR, end="", file=self._stream, flush=True)

    def show(self, run: str, state: str) -> None:
        now, interval_s = time.monotonic(), _TERMINAL_INTERVAL_S if self._rewrites else _LOG_INTERVAL_S
        if self._stream is None or (run == self._run and now - self._shown_at < interval_s):
            return
        self._run, self._shown_at = run, now
        line = f"kvproof: {run}: {state} ({now - self._began_at:.0f} s)"
        if self._rewrites:
            print(_CLEAR + line[: shutil.get_terminal_size().columns - 1], end="", file=self._stream, flush=True)
        else:
            print(line, file=self._stream, flush=True)
