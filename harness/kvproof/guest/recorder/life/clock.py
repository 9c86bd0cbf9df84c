"""A clock that counts its readings, so that two runs which do the same also print the same durations."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from .. import source_lines
from ..changes import note_change
from ..patching import replace_references, wrap

_TICK_S = 0.001
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")


def count_calls(began: float) -> None:
    """The standard library and the recorder keep the real clock, by which they wait."""
    passed_s = 0.0

    def is_the_scripts() -> bool:
        in_main_thread = threading.current_thread() is threading.main_thread()
        return in_main_thread and not source_lines.is_plumbing(sys._getframe(3).f_code.co_filename)

    def read(start: float, original: Callable[[], float]) -> float:
        nonlocal passed_s
        if not is_the_scripts():
            return original()
        note_change("in the runs that repeat an evaluation, its clock ran by its readings and not by the time")
        passed_s += _TICK_S
        return start + passed_s

    def sleep(original: Callable[[float], None], seconds: float) -> None:
        nonlocal passed_s
        original(seconds)
        passed_s += seconds * is_the_scripts()

    for name in _CLOCKS:
        wrap(time, name, partial(read, began if name == "time" else 0.0))
    wrap(time, "sleep", sleep)
    replace_references([getattr(time, name) for name in (*_CLOCKS, "sleep")], in_classes_of=())
