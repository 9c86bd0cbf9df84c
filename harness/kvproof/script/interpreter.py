"""The script's own interpreter, in which torch is imported once and each process is forked."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import msgspec

from kvproof.execution.jobs import outside_any_job
from kvproof.execution.processes import Process, describe_exit, tail
from kvproof.execution.scratch import scratch_folder
from kvproof.guest.protocol import lower
from kvproof.guest.protocol.script import Plan
from kvproof.model.errors import CannotTell, UsageError
from kvproof.model.storage import write_atomically
from kvproof.script.protection import Protection
from kvproof.script.request import Request

_SERVER = Path(__file__).parents[1] / "guest" / "recorder" / "server.py"
_POLL_S = 0.02
_START_DEADLINE_S = 600.0
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def _places(request: Request) -> list[str]:
    """Return the paths that the script is likely to write to or near."""
    named = [os.path.expanduser(word.rpartition("=")[2]) for word in request.arguments]
    paths = [word for word in named if os.sep in word or os.path.exists(word)]
    return [os.getcwd(), os.path.expanduser("~"), *paths]


def _wanted_protection(request: Request) -> str:
    if request.allow_writes:
        return "off"
    return "if-possible" if request.allow_unprotected else "required"


class Interpreter:
    """It leaves no process and no file behind. Raises `UsageError` if the script's writes cannot be held back."""

    def __init__(self, request: Request) -> None:
        self._python, self._requests = request.python, 0
        with ExitStack() as cleanup:
            private = cleanup.enter_context(scratch_folder())
            self.scratch = private / "shared"  # the one folder that kvproof and the script's processes see alike
            self.scratch.mkdir()
            self._server = cleanup.enter_context(self._start(request, private))
            told = self.scratch / "protection.json"
            self._wait_until(told.exists, "start")
            self.protection = msgspec.json.decode(told.read_bytes(), type=Protection)
            if self.protection.kind == "none":
                raise UsageError(self.protection.refusal())
            self._cleanup = cleanup.pop_all()

    def _start(self, request: Request, private: Path) -> Process:
        if request.module:
            root, file = Path.cwd(), Path(*request.script.split(".")).with_suffix(".py")
        else:
            root, file = Path(request.script).resolve().parent, Path(request.script)
        variables = {"OMP_NUM_THREADS": "1", **outside_any_job(os.environ), **_TRACKERS_OFF}
        variables["TORCH_COMPILE_DISABLE"] = "1"  # compiled code would hide its operators from the recorder
        if request.cpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        command: list[str | Path] = [request.python, _SERVER, private, file, root, _wanted_protection(request)]
        return Process([*command, root, *_places(request)], log=self.scratch / "server.log", env=variables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def replace_processes(self, plans: Sequence[Plan]) -> None:
        """End the processes of the last call, start one for each plan, and wait until that is done."""
        file = self.scratch / f"request.{self._requests}.json"
        write_atomically(file, json.dumps(plans, default=lower))
        self._requests += 1
        self._wait_until(lambda: not file.exists(), "import the script's libraries")

    def _wait_until(self, is_done: Callable[[], bool], task: str) -> None:
        deadline = time.monotonic() + _START_DEADLINE_S
        while not is_done():
            if time.monotonic() > deadline:
                raise CannotTell(f"{self._python} did not {task} in {_START_DEADLINE_S:g} s")
            self.pause()

    def pause(self) -> None:
        """Wait a moment. Raises `CannotTell` if the interpreter has gone."""
        time.sleep(_POLL_S)
        if (status := self._server.wait()) is not None:
            python, output = self._python, tail(self._server.log)
            if "No module named 'torch'" in output:
                raise CannotTell(f"{python} has no torch. Name the interpreter that runs your script with --python.")
            raise CannotTell(f"the recorder in {python} {describe_exit(status)}:\n{output}")
