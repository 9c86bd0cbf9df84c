"""Notices that a script resumes from a checkpoint which was there before the check."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kvproof.guest.protocol.script import Occurrence

from . import source_lines
from .observer import Observer
from .patching import after_import, by_name, wrap


def _has_optimizer(loaded: object, depth: int = 3) -> bool:
    if isinstance(loaded, Mapping) and "param_groups" in loaded:
        return True
    parts = loaded.values() if isinstance(loaded, Mapping) else loaded if isinstance(loaded, (list, tuple)) else ()
    return depth > 0 and any(_has_optimizer(part, depth - 1) for part in parts)


def watch(observer: Observer) -> None:
    """A file of pretrained weights may hold an optimizer's state too, but that is not loaded into an optimizer."""
    files: list[str] = []

    def load(argument: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded, file = original(*args, **kwargs), by_name(original, args, kwargs).get(argument)
        path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
        if isinstance(path, (str, os.PathLike)) and (loaded is None or _has_optimizer(loaded)):
            files.append(os.path.abspath(path))
        return loaded

    def load_state(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if files and not observer.tape.window:
            observer.channel.tell(Occurrence("resumes", source_lines.site(), detail=files[-1]))
        original(*args, **kwargs)

    wrap(torch, "load", partial(load, "f"))
    wrap(torch.optim.Optimizer, "load_state_dict", load_state)
    after_import(
        "torch.distributed.checkpoint", lambda it: wrap(it, "load", partial(load, "checkpoint_id"), needed_by=())
    )
