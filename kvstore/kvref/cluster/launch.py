"""`kvref launch`: a job's servers and workers on this machine."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from kvref.cluster.job import PLACEMENT_VARIABLES

_POLL_S = 0.02
_OWN_ERROR_GRACE_S = 5.0
_TERMINATE_GRACE_S = 3.0
_PR_SET_PDEATHSIG = 1

Process = subprocess.Popen[bytes]


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, even by `kill -9`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _start(command: Sequence[str], variables: dict[str, str]) -> Process:
    inherited = {name: value for name, value in os.environ.items() if name not in PLACEMENT_VARIABLES}
    return subprocess.Popen(command, env=inherited | variables, preexec_fn=die_with_parent)


def _wait_for_all(processes: Sequence[Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def _end(processes: Sequence[Process]) -> None:
    for process in processes:
        process.terminate()
    _wait_for_all(processes, _TERMINATE_GRACE_S)
    for process in processes:
        process.kill()
        process.wait()


def _supervise(processes: dict[str, Process], workers: Sequence[Process]) -> int:
    while True:
        finished = all(worker.poll() is not None for worker in workers)
        for name, process in processes.items():
            if status := process.poll():
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                print(f"kvref launch: {name} {how}; ending the job", file=sys.stderr)
                _wait_for_all(workers, _OWN_ERROR_GRACE_S)  # so that each can say what it was doing
                return status if status > 0 else 128 - status
        if finished:
            return 0
        time.sleep(_POLL_S)


def launch(arguments: Sequence[str], *, workers: int, servers: int, imports: Sequence[str] = ()) -> int:
    """Run `python ARGUMENTS` as each worker, and return 0 or the status of the first process to fail.

    Blocks until the job is over, and no process of it is left. Each server first imports the modules in `imports`.
    """
    serve = [sys.executable, "-m", "kvref", "serve", *(f"--import={module}" for module in imports)]
    processes: dict[str, Process] = {}
    with tempfile.TemporaryDirectory(prefix="kvref-") as folder:
        job = {"KVREF_RENDEZVOUS": folder, "KVREF_NUM_WORKERS": str(workers), "KVREF_NUM_SERVERS": str(servers)}
        try:
            for role, count, command in ("server", servers, serve), ("worker", workers, [sys.executable, *arguments]):
                for rank in range(count):
                    processes[f"{role} {rank}"] = _start(command, job | {"KVREF_ROLE": role, "KVREF_RANK": str(rank)})
            return _supervise(processes, list(processes.values())[servers:])
        finally:
            _end(list(processes.values()))
