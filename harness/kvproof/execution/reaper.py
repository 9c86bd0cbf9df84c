"""Runs one command, and ends it with all its descendants as soon as a pipe from the owner closes.

    python -I -S reaper.py LIFELINE_FD[,HELD_FD...] COMMAND...

The pipe closes however the owner ends, `kill -9` included. The reaper is a process of its own because a child that
is stopped, or stuck holding the GIL, cannot end itself. On Linux it adopts orphans, so a descendant that left its
process group is found too. It exits with the command's status, or 128 + the signal that ended it. Until then it holds
the other descriptors open, which keeps the owner's scratch folders from being swept too early.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    found = []
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else []:
        if entry.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(entry))
    return found


def _end_descendants(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    # A killed child's own children become ours, so go on until none is left.
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _wait(child: int, lifeline: int, wakeups: int) -> int:
    while True:
        ready, _, _ = select.select([lifeline, wakeups], [], [])
        if lifeline in ready or set(os.read(wakeups, 4096)) != {signal.SIGCHLD}:
            return 128 + signal.SIGKILL
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code


def main(lifeline: int, held: list[int], command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for descriptor in (lifeline, *held):
        os.set_inheritable(descriptor, False)
    wakeups, notify = os.pipe()
    os.set_blocking(notify, False)
    signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        return _wait(child, lifeline, wakeups)
    finally:
        _end_descendants(child)


if __name__ == "__main__":
    descriptors = [int(word) for word in sys.argv[1].split(",")]
    os._exit(main(descriptors[0], descriptors[1:], sys.argv[2:]))
