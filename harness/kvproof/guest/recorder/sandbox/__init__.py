"""Keeps a script's writes out of the user's files. docs/script-writes.md says what each kind of protection does.

`start` runs in the fork server before any library is imported. Each kind is first tried in a child, on a file of
our own, and counts only if that file comes out unchanged.
"""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kvproof.guest.protocol.script import Protected

from ..forked import in_child
from .kinds import Landlocked, Overlaid, Redirected
from .kinds import Sandbox as Sandbox

_TRIAL_DEADLINE_S = 60.0  # a file server that does not answer blocks whoever looks at its mount
_CANARY = b"as it was"


def _write_to_canary(scratch: Path, sandbox: Sandbox) -> None:
    """Write, truncate, rename and delete behind Python's back."""
    sandbox.prepare(["trial"])
    sandbox.enter("trial")
    commands = "chmod 0 changed; echo > changed; mv renamed other; rm removed; mkdir new; echo seen > seen; cat seen"
    done = subprocess.run(["/bin/sh", "-c", commands], cwd=scratch / "canary", capture_output=True)
    if sandbox.shows_all_writes and done.stdout != b"seen\n":
        raise OSError(f"a write did not reach it: {done.stderr.decode(errors='replace').splitlines()[0]}")


def _try(scratch: Path, make: Callable[..., Sandbox]) -> dict[str, Any]:
    """Return the keywords with which `make` gives the same sandbox again. Raises `OSError` if that does not hold."""
    canary = scratch / "canary"
    canary.mkdir(exist_ok=True)
    for name in ("changed", "renamed", "removed"):
        (canary / name).write_bytes(_CANARY)

    def state() -> dict[Path, tuple[int, int]]:
        return {path: (path.stat().st_mode, path.stat().st_size) for path in canary.iterdir()}

    def work() -> dict[str, Any]:
        sandbox = make()
        _write_to_canary(scratch, sandbox)
        return sandbox.learnt

    before, learnt = state(), in_child(work, deadline_s=_TRIAL_DEADLINE_S)
    if state() != before:
        raise OSError("a write got through it")
    return learnt


def start(scratch: Path, places: list[str], wanted: str) -> tuple[Sandbox | None, Protected]:
    """Protect this process, and say how. There is no sandbox if the script must not run.

    `wanted` is "required", "if-possible" or "off". `places` are paths that the script is likely to use.
    """
    candidates: list[tuple[str, Callable[..., Sandbox]]] = [
        ("overlay", partial(Overlaid, scratch, places)),
        ("overlay", partial(Overlaid, scratch, places, in_memory=True)),  # NFS and overlays cannot hold a layer
        ("landlock", partial(Landlocked, scratch)),
    ]
    problems: dict[str, str] = {}
    sandbox = Sandbox(scratch) if wanted == "off" else None
    for kind, make in candidates:
        if sandbox is None:
            try:
                learnt = _try(scratch, make)
            except OSError as error:
                problems[kind] = str(error)
            else:
                sandbox = make(**learnt)
    if sandbox is None and wanted == "if-possible":
        sandbox = Redirected(scratch)
    return sandbox, sandbox.describe(problems) if sandbox else Protected("none", problems)
