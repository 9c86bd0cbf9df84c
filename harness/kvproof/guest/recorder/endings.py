"""Reports how a process's work ends, by whichever way it leaves: a return, an exception, or one of the exits."""

from __future__ import annotations

import atexit
import contextlib
import linecache
import multiprocessing
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from kvproof.guest.protocol.script import ChildCrashed, Ending

from . import limits, source_lines
from .observer import Observer
from .patching import wrap

# How the recorder's own code hands a call of the script's on to compiled code, which raises with no frame of its own.
_PASSES_ON = re.compile(r"\b(original|operator|function|redispatch|_op_dk|wait|to)\(")
_IN_PLACE_OF_THE_SYSTEM = tuple(os.path.join(source_lines.RECORDER, name) for name in ("sandbox", "outbound.py"))


def _is_ours(error: BaseException, frames: traceback.StackSummary) -> bool:
    if not frames or isinstance(error, (StopIteration, SystemExit, KeyboardInterrupt, MemoryError)):
        return False
    file, line = frames[-1].filename, frames[-1].lineno or 0
    stands_for_the_system = isinstance(error, OSError) and file.startswith(_IN_PLACE_OF_THE_SYSTEM)
    is_recorder = file.startswith(source_lines.RECORDER) and not stands_for_the_system
    return is_recorder and not _PASSES_ON.search(linecache.getline(file, line))


def _print(error: BaseException, *, whole: bool) -> None:
    report = traceback.TracebackException.from_exception(error)
    if not whole and not os.environ.get("KVPROOF_TRACE"):
        hidden = (source_lines.GUEST, "<frozen")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    print("".join(report.format()), file=sys.__stderr__)


def _is_success(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


class Endings:
    def __init__(self, observer: Observer, wind_up: Callable[[], None]) -> None:
        """`wind_up` reports what is left to say of a rank whose script has returned."""
        self._observer, self._channel, self._wind_up = observer, observer.channel, wind_up
        self.before_any_end: Callable[[], None] = lambda: None  # a crash included
        self._exit: SystemExit | None = None  # the last that `sys.exit` raised in the main thread
        self._exit_stack = traceback.StackSummary()
        wrap(os, "_exit", self._exit_at_once)
        wrap(multiprocessing, "process.BaseProcess._bootstrap", self._run_process)

    def watch_interpreter(self) -> None:
        """For a program that the interpreter runs by itself."""
        wrap(sys, "exit", self._note_exit)
        # The first of these comes before threads and loader workers are shut down.
        getattr(threading, "_register_atexit", atexit.register)(self._at_exit)

    def run(self, work: Callable[[], object]) -> None:
        """Return, or raise as `work` does, only in a child of the script that is no rank."""
        try:
            work()
        except BaseException as error:
            self._ended(error)
            raise
        self._ended(None)

    def _ended(self, error: BaseException | None) -> None:
        is_followed = self._channel.is_first or not self._channel.in_child
        if error is not None and not _is_success(error):
            crash = self._describe(error, printing=is_followed)
            if is_followed:
                with contextlib.suppress(Exception):
                    self.before_any_end()
                self._channel.halt(crash)
            self._channel.tell(ChildCrashed(crash))
        elif is_followed:
            try:
                if not self._channel.in_child:
                    self._wind_up()
                    self.before_any_end()
            except Exception as later:
                self._ended(later)
            self._channel.halt(Ending("returned"))

    def _describe(self, error: BaseException, *, printing: bool) -> Ending:
        frames = self._exit_stack if error is self._exit else traceback.extract_tb(error.__traceback__)
        files = [frame.filename for frame in frames if not frame.filename.startswith(source_lines.GUEST)]
        if isinstance(error, SystemExit) and error.__context__ and files and not source_lines.is_users(files[-1]):
            return self._describe(error.__context__, printing=printing)  # as `torch.multiprocessing.spawn` exits
        is_ours = _is_ours(error, frames)
        if printing:
            _print(error, whole=is_ours)
        problem = traceback.format_exception_only(type(error), error)[-1].strip()
        return Ending(
            "crashed",
            source_lines.printable(problem),
            limits.explain(error, on_a_card=bool(self._observer.plan.cards)),
            *source_lines.position([(frame.filename, frame.lineno or 0, frame.name) for frame in frames]),
            own_fault=is_ours,
        )

    def _run_process(self, original: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        work = process.run
        process.run = lambda: self.run(work)
        return original(process, *args, **kwargs)

    def _exit_at_once(self, original: Callable[[int], NoReturn], status: int) -> None:
        """`os._exit` would take all that is not yet reported with it."""
        if not status:
            self._ended(None)
        original(status)

    def _note_exit(self, original: Callable[..., NoReturn], *args: Any) -> None:
        try:
            original(*args)
        except SystemExit as stop:
            if threading.current_thread() is threading.main_thread():
                self._exit, self._exit_stack = stop, traceback.extract_stack()
            raise

    def _at_exit(self) -> None:
        self._ended(getattr(sys, "last_value", None) or self._exit)
