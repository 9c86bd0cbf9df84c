"""The parent of one process of `kvref launch`, which ends it and all that it has started when the launcher goes.

    python -I -S keeper.py DESCRIPTOR

The descriptor is a socket to the launcher. The command comes in on it, as a line of JSON, and the command's status goes
out. It closes however the launcher ends, `kill -9` included. On Linux the keeper adopts orphans, so it also finds
those that have left their process group. It imports only the standard library, to start quickly and stay small.
"""

import collections
import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
TERMINATE_GRACE_S = 3.0
KILL_TIMEOUT_S = 10.0
_LAST_OUTPUT_GRACE_S = 1.0  # a failed command's traceback may still be on its way through a child such as `tee`
_POLL_S = 0.02
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, even by `kill -9`."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def adopt_orphans() -> None:
    """Have Linux make this process the parent of each descendant that loses its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants(*, spared: Collection[int] = ()) -> list[int]:
    """List this process's descendants, apart from the `spared` and theirs. Without a /proc of our own, give none."""
    children = collections.defaultdict(list)
    if os.path.realpath("/proc/self") == f"/proc/{os.getpid()}":
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError, IndexError):
                children[int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])].append(pid)
    found = [os.getpid()]
    for parent in found:
        found += [pid for pid in children.pop(parent, ()) if pid not in spared]
    return found[1:]


def send_signal(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class _Keeper:
    """Has started the command once the constructor returns."""

    def __init__(self, launcher: socket.socket, command: list[str]) -> None:
        self._launcher = launcher
        self._signals, notify = os.pipe()
        os.set_blocking(notify, False)
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *ENDING_SIGNALS):
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: None)
        adopt_orphans()
        self._process = subprocess.Popen(command, preexec_fn=die_with_parent)
        # The command stays in the launcher's group, where it has the terminal. A kill of that group must miss us.
        # With us in the same session, the command's exit could orphan that group, and the kernel would hang it up.
        os.setsid()

    def _reap(self) -> bool:
        """Collect the children that have ended, report the command's status, and tell whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid and self._process.returncode is None:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])
                    with contextlib.suppress(OSError):
                        self._launcher.sendall(str(self._process.returncode).encode())
        except ChildProcessError:
            return False
        return True

    def wait(self) -> None:
        """Block until the job is over, the command has failed, no descendant is left, or a signal says to end."""
        while self._reap() and not self._process.returncode:
            if select.select([self._launcher.fileno(), self._signals], [], [])[0] != [self._signals]:
                return
            if set(os.read(self._signals, 4096)) != {signal.SIGCHLD}:
                return
        self._let_end(_LAST_OUTPUT_GRACE_S)

    def _let_end(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._reap() and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _signal_all(self, *numbers: int) -> None:
        pids = {*descendants(), *([self._process.pid] if self._process.returncode is None else [])}
        for number in numbers:
            send_signal(pids, number)

    def end(self) -> None:
        """Ask the command and its descendants to end, then kill those that have not."""
        if self._reap():
            self._signal_all(signal.SIGTERM, signal.SIGCONT)
        self._let_end(TERMINATE_GRACE_S)
        deadline = time.monotonic() + KILL_TIMEOUT_S
        while self._reap() and time.monotonic() < deadline:  # again and again, since one may fork as it is killed
            self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_S)


def main(launcher: socket.socket) -> None:
    with launcher.makefile("rb") as incoming:
        line = incoming.readline()
    if not line.endswith(b"\n"):
        return
    command, folder = json.loads(line)
    keeper = _Keeper(launcher, command)
    try:
        keeper.wait()
    finally:
        keeper.end()
    if select.select([launcher], [], [], 0)[0]:  # the job is over, and a launcher that was killed cannot tidy up
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
