"""Sends the libraries' functions that open a path in compiled code through a `Shadow`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from ..patching import after_import, replace_references, wrap
from .shadow import Shadow, mode_of

_READS, _REPLACES, _CHANGES = "reads", "replaces", "changes"
# By module: the function, the position and the name of its path argument, and what it does to that file.
_FUNCTIONS = {
    "torch": [
        ("save", 1, "f", _REPLACES),
        ("load", 0, "f", _READS),
        ("from_file", 0, "filename", _READS),
        ("jit.save", 1, "f", _REPLACES),
        ("jit.load", 0, "f", _READS),
        ("_C.ScriptModule.save", 1, "filename", _REPLACES),
        ("_C.ScriptFunction.save", 1, "filename", _REPLACES),
    ],
    "torch.export": [("save", 1, "f", _REPLACES), ("load", 0, "f", _READS)],
    "safetensors": [("serialize_file", 1, "filename", _REPLACES), ("safe_open", 0, "filename", _READS)],
    "tokenizers": [("Tokenizer.save", 1, "path", _REPLACES), ("Tokenizer.from_file", 0, "path", _READS)],
    "sqlite3": [("connect", 0, "database", _CHANGES)],
    "pyarrow": [("memory_map", 0, "path", _READS)],
}
_NOT_FILES = (":memory:", "file:")


def _place(shadow: Shadow, path: Any, effect: str) -> Any:
    if not isinstance(path, (str, os.PathLike)) or os.fsdecode(path).startswith(_NOT_FILES):
        return path
    try:
        entry = shadow.find(path)
    except OSError:  # the library meets the same error, and words it in its own way
        return path
    if effect == _READS:
        return path if entry.current == os.path.abspath(path) else entry.current
    if effect == _CHANGES:  # a database's newest rows may still be in its log
        log = shadow.find(f"{entry.path}-wal")
        if mode_of(log.current):
            shadow.to_change(log)
    with contextlib.suppress(PermissionError):  # then it can only be read
        return shadow.to_write(entry, keep=effect == _CHANGES)
    return entry.current


def _cover(shadow: Shadow, functions: list[tuple[str, int, str, str]], module: Any) -> None:
    def around(position: int, name: str, effect: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            args = (*args[:position], _place(shadow, args[position], effect), *args[position + 1 :])
        elif name in kwargs:
            kwargs[name] = _place(shadow, kwargs[name], effect)
        return original(*args, **kwargs)

    wrappers = []
    for path, position, name, effect in functions:
        with contextlib.suppress(TypeError, AttributeError):  # a release that lacks it, or whose classes are frozen
            wrap(module, path, functools.partial(around, position, name, effect), needed_by=())
            wrappers.append(functools.reduce(getattr, path.split("."), module))
    replace_references(wrappers, in_classes_of=())


def redirect(shadow: Shadow) -> None:
    for name, functions in _FUNCTIONS.items():
        after_import(name, functools.partial(_cover, shadow, functions))
