"""Imports torch once, and forks a process for each role that is asked for.

    python server.py SCRATCH FILE ROOT PROTECTION [PLACE ...]

FILE is the script, and ROOT the folder from which it imports its own modules. The rest is for `sandbox.start`.
Requests arrive as SCRATCH/shared/request.N.json. Each one first ends the processes of the one before.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import importlib
import itertools
import json
import os
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

_POLL_S = 0.02
# Slow to import, and indifferent to a rank that is set afterwards.
_SHARED_IMPORTS = ("accelerate", "lightning", "pytorch_lightning", "torch", "torchvision", "transformers")


def _sets_a_variable(statement: ast.stmt) -> bool:
    """Say whether a statement only puts constants into `os.environ`."""
    names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    attributes = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    return names == {"os"} and attributes - {"setdefault"} == {"environ"}


def _import_leading_libraries(script: Path, root: Path, visited: set[Path]) -> bool:
    """Run a file's opening imports of large libraries, and those of the script's own modules among them.

    The opening ends where the script may change its variables or its path. Return whether it is the whole file.
    """
    visited.add(script)
    for statement in ast.parse(script.read_bytes()).body:
        code = compile(ast.Module([statement], []), str(script), "exec")
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            name = statement.names[0].name if isinstance(statement, ast.Import) else statement.module or ""
            relative = getattr(statement, "level", 0)
            own, package = (script.parent if relative else root) / f"{name.replace('.', '/')}.py", name.split(".")[0]
            if own.is_file():
                if own not in visited and not _import_leading_libraries(own, root, visited):
                    return False
            elif package in _SHARED_IMPORTS and not relative and not (root / package).exists():
                exec(code, {})
        elif _sets_a_variable(statement):
            exec(code, {"os": os})
        elif any(getattr(node, "id", "") in ("os", "sys") for node in ast.walk(statement)):
            return False
    return True


def _import_dynamo() -> None:
    with contextlib.suppress(Exception):  # every optimizer imports it
        importlib.import_module("torch._dynamo")


def _import_shared(script: Path, root: Path) -> None:
    _import_dynamo()
    with contextlib.suppress(Exception):  # the script meets the same error, and shows it in its own place
        _import_leading_libraries(script, root, set())


def _group(plan: Any) -> str:
    """Name the processes that see each other's files."""
    return "ranks" if plan.role == "rank" else str(plan.name)


def _fork(plan: Any, run: Callable[..., None], sandbox: Any) -> int:
    child = os.fork()
    if child:
        with contextlib.suppress(OSError):
            os.setpgid(child, child)
        return child
    try:
        os.setpgid(0, 0)
        with open(plan.log, "ab") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        sandbox.enter(_group(plan))
        run(plan)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(folder: Path, run: Callable[..., None], channel: Any, sandbox: Any) -> None:
    from kvproof.guest.protocol import lift
    from kvproof.guest.protocol.script import Died

    children: dict[int, Any] = {}
    for number in itertools.count():
        request = folder / f"request.{number}.json"
        while not request.exists():
            time.sleep(_POLL_S)
            for child in list(children):
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    plan = children.pop(child)
                    code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
                    channel.Channel(Path(plan.folder), plan.name, sender="server").send(Died(code))
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)
        plans = json.loads(request.read_text(), object_hook=lift)
        sandbox.prepare(map(_group, plans))
        children = {_fork(plan, run, sandbox): plan for plan in plans}
        request.unlink()


def main() -> None:
    scratch, file, root, protection, *places = sys.argv[1:]
    sys.dont_write_bytecode = True
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    for name, folder in (("kvproof", here.parents[1]), ("kvproof.guest", here.parent)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    census = importlib.import_module("kvproof.guest.recorder.census")
    listed = census.wake_driver()
    sandbox = importlib.import_module("kvproof.guest.recorder.sandbox").start(Path(scratch), places, protection)
    if sandbox is None:
        signal.pause()  # kvproof reads why, and ends this process
    process = importlib.import_module("kvproof.guest.recorder.process")
    found = census.take(listed)
    # Imports that would start CUDA are left to each process.
    choices: list[Callable[[], None]] = [functools.partial(_import_shared, Path(file), Path(root)), _import_dynamo]
    for imports in choices:
        if not found.cards or census.survives(imports):
            imports()
            break
    gc.freeze()
    sys.stdout.flush()
    run = functools.partial(process.run, census=found)
    _serve(Path(scratch, "shared"), run, importlib.import_module("kvproof.guest.recorder.channel"), sandbox)


if __name__ == "__main__":
    main()
