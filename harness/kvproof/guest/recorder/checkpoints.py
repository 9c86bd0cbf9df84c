"""Logs where a script saves and loads tensors."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from kvproof.guest.protocol.events import Load, Save

from . import source_lines
from .observer import Observer
from .patching import after_import, by_name, wrap

# The module, the function, and its argument that names the file.
_FUNCTIONS: list[tuple[type[Save | Load], str, str, str]] = [
    (Save, "torch", "save", "f"),
    (Load, "torch", "load", "f"),
    (Save, "torch.distributed.checkpoint", "save", "checkpoint_id"),
    (Load, "torch.distributed.checkpoint", "load", "checkpoint_id"),
    (Save, "safetensors.torch", "save_file", "filename"),
    (Load, "safetensors.torch", "load_file", "filename"),
]


def watch(observer: Observer) -> None:
    def around(kind: type[Save | Load], argument: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = by_name(original, args, kwargs).get(argument)
        path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
        if observer.tape.listening and isinstance(path, (str, os.PathLike)):
            observer.log(kind(source_lines.site(), os.fsdecode(path)))
        return original(*args, **kwargs)

    for kind, module, name, argument in _FUNCTIONS:
        after_import(module, partial(wrap, path=name, around=partial(around, kind, argument), needed_by=()))
