"""Logs the files that a script writes and reads back, and where it saves and loads tensors."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from kvproof.guest.protocol.events import Load, Save
from kvproof.guest.protocol.life import FileUse

from .. import flat, source_lines
from ..changes import note_change
from ..observer import Observer
from ..patching import after_import, replace_references, wrap
from ..tensors import leaves, local, tensors_in
from .figures import Figures

# The module, the function, and the position and the name of its argument that names one file, if it has one.
_SAVES = [
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("pickle", "dump", 1, "file"),
    ("torch.distributed.checkpoint", "save", None, ""),
    ("torch.distributed.checkpoint", "async_save", None, ""),
]
_LOADS = [
    ("torch", "load", 0, "f"),
    ("safetensors.torch", "load_file", 0, "filename"),
    ("safetensors", "safe_open", 0, "filename"),
    ("pickle", "load", 0, "file"),
    ("torch.distributed.checkpoint", "load", None, ""),
]
_NO_DATA = (".py", ".pyc", ".so", ".lock")
_MOST_USES = 2000  # of one window
_DEPTH = 12  # of the containers in a checkpoint
_PATIENCE_S = 30.0  # for a thread that is saving


def _path_in(args: Any, kwargs: Any, position: int | None, name: str) -> str:
    file = args[position] if position is not None and position < len(args) else kwargs.get(name)
    return os.fsdecode(file) if isinstance(file, (str, os.PathLike)) else ""


def _state_of(saved: Any, *, by_all_ranks: bool) -> object:
    """A module or an optimizer may be saved as it is. Another object's `state_dict` may call a collective."""
    has_state = isinstance(saved, (Module, Optimizer)) or (by_all_ranks and hasattr(saved, "state_dict"))
    return saved.state_dict() if has_state else saved


def _held_of(tensor: Tensor) -> int:
    if hasattr(tensor, "local_shards"):  # a ShardedTensor
        return sum(shard.tensor.numel() for shard in tensor.local_shards())
    return local(tensor).numel()


def _is_plain_data(loaded: object) -> bool:
    """Say whether what was loaded is no checkpoint, but a vocabulary or a log."""
    return all(isinstance(leaf, (str, int, float)) for leaf in leaves(loaded, depth=_DEPTH))


class Files:
    def __init__(self, observer: Observer, figures: Figures) -> None:
        self._observer, self._figures = observer, figures
        plan = observer.plan
        self._ours = (os.path.dirname(plan.folder), "/proc/", "/sys/", "/dev/")
        self._shadow = os.path.join(plan.shelter.shadow, "written") if plan.shelter.shadow else ""
        self._window, self._uses = -1, 0
        self._inside = 0  # saves and loads in progress, which call each other
        self._looking = threading.local()
        wrappers: list[Any] = []

        def patch(kind: Callable[..., Any], name: str, position: int | None, keyword: str, module: Any) -> None:
            wrap(module, name, partial(kind, position, keyword), needed_by=())
            wrappers.extend(filter(None, [getattr(module, name, None)]))

        for kind, functions in ((self._save, _SAVES), (self._load, _LOADS)):
            for module, *function in functions:
                after_import(module, partial(patch, kind, *function))  # type: ignore[arg-type]
        replace_references(wrappers, in_classes_of=())
        sys.addaudithook(self._audit)
        observer.before_update.append(self._finish_saving)

    def _audit(self, event: str, args: Any) -> None:
        if event == "open" and not isinstance(args[0], int):
            writes = args[2] & (os.O_WRONLY | os.O_RDWR)
            self._note("read" if not writes else "append" if args[2] & os.O_APPEND else "write", args[0])
        elif event == "os.rename":
            self._note("rename", args[1], args[0])

    def _full(self, path: Any) -> str:
        full = os.path.realpath(os.fsdecode(path))
        return full[len(self._shadow) :] if self._shadow and full.startswith(self._shadow) else full

    def _note(self, how: str, path: Any, source: Any = "") -> None:
        if not self._observer.tape.listening or getattr(self._looking, "now", False):
            return
        self._looking.now = True
        try:
            full = self._full(path)
            if full.startswith(self._ours) or full.endswith(_NO_DATA) or (how == "read" and self._is_old(full)):
                return
            window, site = self._observer.tape.window, source_lines.site()
            self._window, self._uses = window, self._uses + 1 if window == self._window else 0
            if self._uses < _MOST_USES:
                shown = map(source_lines.printable, (full, source and self._full(source)))
                self._observer.channel.send(FileUse(how, next(shown), site, next(shown)))
            if how in ("write", "append"):
                self._figures.follow_file(full, site, appends=how == "append")
        finally:
            self._looking.now = False

    def _is_old(self, path: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return os.stat(path).st_mtime < self._observer.plan.life.began
        return False

    def _save(self, position: int | None, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = _path_in(args, kwargs, position, name)
        if self._observer.tape.listening and not self._inside:
            self._describe(next(iter([*args, *kwargs.values()]), None), path, by_all_ranks=position is None)
        if path:
            self._note("write", path)
        result = self._call(original, args, kwargs)
        if hasattr(result, "result"):
            note_change("an asynchronous save was waited for")
            result.result()
        return result

    def _describe(self, saved: object, path: str, *, by_all_ranks: bool) -> None:
        with self._observer.tape.paused():
            parts = [_state_of(leaf, by_all_ranks=by_all_ranks) for leaf in leaves(saved, depth=_DEPTH)]
            tensors = [each for each in tensors_in(parts, depth=_DEPTH) if each.dtype.is_floating_point]
            weights = [each for each in self._observer.models.state().values() if isinstance(each, Parameter)]
            pieces = list(filter(None, map(flat.piece_of, weights)))
            shapes = {each.shape for each in weights} | {piece.holder.shape for piece in pieces}
            event = Save(source_lines.site(), source_lines.printable(path and self._full(path)))
            event.elements = sum(map(_held_of, tensors))
            event.like_weights = sum(each.shape.numel() for each in tensors if each.shape in shapes)
            hollow = [piece for piece in pieces if piece.is_hollow and piece.weight.requires_grad]
            if any(each.shape == (0,) for each in tensors) and not all(piece.weight.numel() for piece in hollow):
                event.placeholders = sum(math.prod(piece.shape) for piece in hollow)
        self._observer.channel.send(event)
        if isinstance(saved, Mapping):
            self._figures.note("the checkpoint's", saved)

    def _load(self, position: int | None, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = _path_in(args, kwargs, position, name)
        if path:
            self._note("read", path)
        path = path or _path_in([getattr(each, "name", None) for each in args[:1]], {}, position, name)
        loaded = None
        try:
            loaded = self._call(original, args, kwargs)
            return loaded
        finally:
            if self._observer.tape.listening and not self._inside and not _is_plain_data(loaded):
                self._observer.log(Load(source_lines.site(), source_lines.printable(path and self._full(path))))

    def _call(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._inside += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._inside -= 1

    def _finish_saving(self, _: object) -> None:
        """A restart is to find whole files."""
        deadline = time.monotonic() + _PATIENCE_S
        if self._observer.tape.window + 1 == self._observer.plan.steps:
            while self._inside and time.monotonic() < deadline:
                time.sleep(0.01)
