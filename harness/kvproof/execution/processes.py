"""Child processes that cannot outlive their owner."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from kvproof.execution.scratch import lifelines, scratch_folder

_REAPER = Path(__file__).with_name("reaper.py")
_END_TIMEOUT_S = 30


class Process:
    """A running command, with stdout and stderr appended to `log`.

    It ends, with every descendant, on `end()` or when this process ends in any way.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        try:
            with log.open("ab") as output, lifelines() as of_folders:
                passed = [lifeline, *of_folders]
                self._reaper = subprocess.Popen(
                    [sys.executable, "-I", "-S", _REAPER, ",".join(map(str, passed)), *command],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd=cwd,
                    pass_fds=passed,
                    start_new_session=True,  # a signal to our process group must not take the reaper with it
                )
        finally:
            os.close(lifeline)

    def wait(self, timeout_s: float = 0) -> int | None:
        """Return the exit status (128 + N after signal N), or None if it still runs after `timeout_s`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(timeout_s)
        return self._reaper.returncode

    def end(self) -> None:
        """Kill the command and its descendants, and wait until they are gone."""
        self._lifeline.close()
        self.wait(_END_TIMEOUT_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


def run(
    command: Sequence[str | Path], *, timeout_s: float, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> tuple[int | None, str]:
    """Run a command to its end. Return its status, None if it ran out of time, and the last MiB of its output.

    Its temporary files go with it, even if it is killed.
    """
    with scratch_folder() as folder:
        env = {**(os.environ if env is None else env), "TMPDIR": str(folder)}
        with Process(command, log=folder / "output", env=env, cwd=cwd) as process:
            status = process.wait(timeout_s)
        return status, tail(process.log, max_bytes=1 << 20)


def tail(log: Path, *, max_bytes: int = 3000) -> str:
    """Return the end of a log file, or nothing if there is none."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - max_bytes))
            return file.read(max_bytes).decode(errors="replace").strip()
    except FileNotFoundError:
        return ""


def describe_exit(status: int) -> str:
    """Put an exit status into words, such as "was killed by SIGSEGV"."""
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(status - 128).name}"
    return f"exited with status {status}"
