"""Finds the processes below one, wherever their sessions and groups have gone. Without /proc there seem to be none."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection

_PR_SET_CHILD_SUBREAPER = 36
BUSY = ("R", "D")  # running, or reading a disk


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> dict[int, dict[int, str]]:
    """Return the state of each process, by its parent."""
    found: dict[int, dict[int, str]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{entry}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            found.setdefault(int(parent), {})[int(entry)] = state.decode()
    return found


def below(pid: int) -> dict[int, str]:
    """Return the state of each descendant, as the letter that `ps` shows."""
    children, found, parents = _children(), {}, [pid]
    while parents:
        own = children.pop(parents.pop(), {})
        found.update(own)
        parents += own
    return found


def kill_all(*, but: Collection[int]) -> None:
    """After `adopt_orphans`, a killed child's own children become ours, so go on until none is left."""
    while True:
        doomed = [pid for pid in _children().get(os.getpid(), {}) if pid not in but]
        if not doomed:
            return
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)
