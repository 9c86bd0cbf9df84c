"""What this machine is, for the run record."""

import os
import platform
import shutil
import subprocess
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from kvproof.model.record import Environment, Run

_QUERY_TIMEOUT_S = 20


def _ask(program: str, *arguments: str, cwd: Path | None = None) -> str:
    if shutil.which(program) is None:
        return ""
    try:
        answer = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=_QUERY_TIMEOUT_S, cwd=cwd
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout.strip() if answer.returncode == 0 else ""


def describe_machine(project: Path | None = None) -> Environment:
    """Describe this machine, with the commit of the repository that holds `project` (or the current folder)."""
    listing = _ask("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    cards = [line.rpartition(",") for line in listing.splitlines()]
    return Environment(
        host=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        python=platform.python_version(),
        kvproof=version("kvproof"),
        commit=_ask("git", "rev-parse", "HEAD", cwd=project),
        gpus=[name.strip() for name, _, _ in cards],
        gpu_driver=cards[0][2].strip() if cards else "",
    )


def begin_run(*, name: str = "", seed: int = 0, project: Path | None = None) -> Run:
    """Return the header of a run that starts now on this machine."""
    now = datetime.now(UTC)
    return Run(
        id=f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}",
        started=now.isoformat(timespec="milliseconds"),
        seed=seed,
        name=name,
        environment=describe_machine(project),
    )
