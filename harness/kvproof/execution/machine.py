"""What this machine is, for the run record."""

import hashlib
import os
import platform
import shutil
import subprocess
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from kvproof.model.record import Environment, Run

_QUERY_TIMEOUT_S = 20
# Of the files that git does not track, only these count as code: reports and checkpoints change with every run.
_SOURCES = (":/*.py", ":/*.toml")
_MOST_UNTRACKED = 1000


def _ask(program: str, *arguments: str, cwd: Path | None = None) -> str | None:
    """Return what a program prints, or None if it is missing or fails."""
    if shutil.which(program) is None:
        return None
    try:
        answer = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=_QUERY_TIMEOUT_S, cwd=cwd
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout.strip() if answer.returncode == 0 else None


def _uncommitted(project: Path) -> str | None:
    """Return a digest of how the working tree differs from its commit: empty if it does not, None if not known."""
    # Unlike `git diff` and `git status`, these two never write to the repository's index.
    patch = _ask("git", "diff-index", "--patch", "--full-index", "HEAD", "--", cwd=project)
    listing = _ask("git", "ls-files", "-z", "--others", "--exclude-standard", "--", *_SOURCES, cwd=project)
    if patch is None or listing is None:
        return None
    untracked = sorted(filter(None, listing.split("\0")), key=lambda name: (name.count("/"), name))
    digest = hashlib.sha256(patch.encode())
    for name in untracked[:_MOST_UNTRACKED]:
        digest.update(name.encode())
        with suppress(OSError):
            if (project / name).is_file():
                digest.update((project / name).read_bytes())
    return digest.hexdigest()[:12] if patch or untracked else ""


def describe_machine(project: Path | None = None) -> Environment:
    """Describe this machine, with the commit of the repository that holds `project` (or the current folder)."""
    listing = _ask("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader") or ""
    cards = [line.rpartition(",") for line in listing.splitlines()]
    return Environment(
        host=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        python=platform.python_version(),
        kvproof=version("kvproof"),
        commit=_ask("git", "rev-parse", "HEAD", cwd=project) or "",
        gpus=[name.strip() for name, _, _ in cards],
        gpu_driver=cards[0][2].strip() if cards else "",
    )


def begin_run(*, name: str = "", seed: int = 0, project: Path | None = None) -> Run:
    """Return the header of a run that starts now on this machine."""
    now, machine = datetime.now(UTC), describe_machine(project)
    if machine.commit:
        machine.uncommitted = _uncommitted(project or Path())
    return Run(
        id=f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}",
        started=now.isoformat(timespec="milliseconds"),
        seed=seed,
        name=name,
        environment=machine,
    )
