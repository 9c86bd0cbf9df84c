"""What to check and how, settled and vetted once."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from kvproof.model.errors import UsageError
from kvproof.model.record import REPLAY_OUT
from kvproof.script.judges.finding import CAUSES

MAX_DEVICES = 16
MAX_STEPS = 1000
MAX_SEED = 2**31 - 1
DEFAULT_DEVICES = (2,)
DEFAULT_STEPS = 20
DEFAULT_DEADLINE_S = 600.0


def _whole(value: object, name: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise UsageError(f"{name}: {value!r} is not a whole number from {least} to {most}")
    return value


def _script(script: str, *, module: bool) -> str:
    if module:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", script) or script.endswith(".py"):
            raise UsageError(f"-m: {script!r} is not a module's name, such as package.train")
        return script
    file = os.path.expanduser(script)
    if not os.path.isfile(file):
        problem = "it is a folder; name the training script" if os.path.isdir(file) else "there is no such file"
        raise UsageError(f"{script}: {problem}")
    if Path(file).suffix in (".ipynb", ".sh"):
        raise UsageError(f"{script}: not a Python script. Name the file that torchrun would start.")
    return file


def _interpreter(python: str) -> str:
    path = os.path.expanduser(python)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise UsageError(f"--python: {python} is not an interpreter that can be run")
    return os.path.abspath(found)  # not resolved: the link's place selects the virtual environment


class Request(Struct, kw_only=True):
    """Raises `UsageError` for anything that is wrong, before the script runs."""

    script: str  # a file, or with `module` a dotted name
    module: bool = False
    arguments: Sequence[str] = ()
    python: str = sys.executable
    devices: Sequence[int] = DEFAULT_DEVICES
    steps: int = DEFAULT_STEPS
    seed: int = 0
    cpu: bool = False
    allow_writes: bool = False
    allow_unprotected: bool = False
    deadline_s: float = DEFAULT_DEADLINE_S
    intended: Mapping[str, str] = {}  # cause -> reason

    def __post_init__(self) -> None:
        self.script, self.python = _script(self.script, module=self.module), _interpreter(self.python)
        self.devices = sorted({_whole(count, "devices", 1, MAX_DEVICES) for count in self.devices} - {1})
        if not self.devices:
            raise UsageError("devices: name a count of 2 or more. One device is always run, to compare with.")
        _whole(self.steps, "steps", 1, MAX_STEPS)
        _whole(self.seed, "seed", 0, MAX_SEED)
        if not self.deadline_s > 0:
            raise UsageError(f"deadline_s: {self.deadline_s!r} is not a number of seconds above 0")
        for cause in self.intended:
            if cause not in CAUSES:
                raise UsageError(f"intended: there is no cause {cause!r}. The causes are {', '.join(CAUSES)}.")

    @property
    def name(self) -> str:
        return self.script if self.module else os.path.basename(self.script)

    def command(self, devices: int) -> str:
        """Return the command line that checks one device count again."""
        words = ["kvproof", "script", *(["-m"] * self.module), self.script]
        words += ["--devices", str(devices), "--steps", str(self.steps)]
        words += ["--python", self.python] * (self.python != sys.executable)
        words += ["--seed", str(self.seed)] * bool(self.seed)
        words += ["--deadline", f"{self.deadline_s:g}"] * (self.deadline_s != DEFAULT_DEADLINE_S)
        words += ["--cpu"] * self.cpu + ["--allow-writes"] * self.allow_writes
        words += ["--allow-unprotected"] * self.allow_unprotected
        words += ["--out", REPLAY_OUT]
        return shlex.join([*words, *(["--", *self.arguments] if self.arguments else [])])
