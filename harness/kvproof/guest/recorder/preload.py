"""Imports the large libraries with which a script opens, once for all its processes. This only saves time."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from . import source_lines

# Slow to import, and indifferent to a rank that is set afterwards.
_SHARED_IMPORTS = ("accelerate", "lightning", "pytorch_lightning", "torch", "torchvision", "transformers")


def _is_shared(package: str) -> bool:
    """Importing DeepSpeed may start CUDA, which no fork survives."""
    return package in _SHARED_IMPORTS or (
        package == "deepspeed" and not importlib.import_module("torch").cuda.device_count()
    )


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
            elif _is_shared(package) and not relative and not (root / package).exists():
                exec(code, {})
        elif _sets_a_variable(statement):
            exec(code, {"os": os})
        elif any(getattr(node, "id", "") in ("os", "sys") for node in ast.walk(statement)):
            return False
    return True


def import_dynamo() -> None:
    with contextlib.suppress(Exception):  # every optimizer imports it
        importlib.import_module("torch._dynamo")


def watch_imports() -> Callable[[], list[str]]:
    """Return a function that lists the libraries' modules which this process has imported since, and others may share.

    As in an opening, the list ends where the script sets a variable.
    """
    known, folders = set(sys.modules), tuple(os.path.join(each, "") for each in sys.path if "-packages" in each)
    final: list[list[str]] = []

    def imported() -> list[str]:
        new = [(name, module) for name, module in list(sys.modules.items()) if name not in known]
        shared = [(name, module) for name, module in new if _is_shared(name.partition(".")[0])]
        return [name for name, module in shared if str(vars(module).get("__file__")).startswith(folders)]

    def audit(event: str, _: object) -> None:
        if event in ("os.putenv", "os.unsetenv") and not final and source_lines.is_at_the_users_call():
            final.append(imported())

    sys.addaudithook(audit)
    return lambda: final[0] if final else imported()


def import_modules(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def import_shared(script: Path, root: Path) -> None:
    import_dynamo()
    with contextlib.suppress(Exception):  # the script meets the same error, and shows it in its own place
        _import_leading_libraries(script, root, set())
