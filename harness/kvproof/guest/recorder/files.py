"""Keeps the script's writes out of the user's files: they go to a scratch tree, which is laid over the real one.

This covers what goes through Python's own file functions, `torch.save`, safetensors and tokenizers.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import inspect
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .patching import after_import, by_name, replace_references, wrap

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")


class _Entry:
    """A directory entry that gives the path as the script knows it."""

    def __init__(self, entry: Any, folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _wraps_a_builtin(value: Any) -> bool:
    return inspect.isbuiltin(getattr(value, "__wrapped__", None))


def _cover_numpy(module: Any) -> None:
    """`savetxt` and `loadtxt` take `open` from a table that is filled at import."""
    table = getattr(getattr(module, "_file_openers", None), "_file_openers", {})
    table[None] = open


class Overlay:
    def __init__(self, folder: str, *, scratch: str) -> None:
        self._written, self._removed = os.path.join(folder, "written"), os.path.join(folder, "removed")
        # Downloads are shared with later runs, and are often read by compiled code, which would not see the overlay.
        caches = [os.path.expanduser("~/.cache"), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._exempt = tuple(
            os.path.join(os.path.abspath(path), "") for path in (scratch, "/dev", "/proc", "/sys", *caches)
        )
        here = os.path.join(os.getcwd(), "")
        self._project = here if here.startswith(self._exempt) else "\0"  # a project that lies inside a cache
        self._lstat = os.lstat
        wrap(io, "open", self._open, builtins)
        wrap(os, "open", self._os_open)
        for name in ("stat", "lstat", "access", "readlink", "listxattr"):
            wrap(os, name, self._reading)
        for name in ("chmod", "utime", "truncate", "chown", "setxattr"):
            wrap(os, name, self._changing)
        for name in ("unlink", "remove", "rmdir"):
            wrap(os, name, self._remove)
        for name in ("rename", "replace"):
            wrap(os, name, self._rename)
        for name in ("symlink", "link"):
            wrap(os, name, self._link)
        wrap(os, "mkdir", self._mkdir)
        wrap(os, "chdir", self._chdir)
        wrap(os, "scandir", self._list)
        wrap(os, "listdir", self._list_names)
        shutil._use_fd_functions = False  # type: ignore[attr-defined]  # a descriptor has no path to redirect
        if hasattr(shutil, "_rmtree_impl"):
            shutil._rmtree_impl = shutil._rmtree_unsafe  # type: ignore[attr-defined]
        wrappers = [each for each in (io.open, *vars(os).values()) if _wraps_a_builtin(each)]
        replace_references(wrappers, in_classes_of=("glob", "pathlib", "tempfile"))
        self._cover_libraries()

    def _cover_libraries(self) -> None:
        wrap(torch, "save", self._compiled("f", writes=True), torch.serialization)
        wrap(torch, "load", self._compiled("f", writes=False), torch.serialization)
        wrap(torch.jit, "save", self._compiled("f", writes=True))
        wrap(torch.jit.RecursiveScriptModule, "save", self._compiled("f", writes=True))
        wrap(getattr(torch, "export", None), "save", self._compiled("f", writes=True))
        wrap(getattr(torch, "export", None), "load", self._compiled("f", writes=False))
        after_import("safetensors.torch", self._cover_safetensors)
        after_import("tokenizers", self._cover_tokenizers)
        after_import("numpy.lib._datasource", _cover_numpy)

    def _cover_safetensors(self, module: Any) -> None:
        # Libraries have imported the public functions by name already, so go below those.
        wrap(module, "serialize_file", lambda original, data, path, **more: original(data, self.to_write(path), **more))
        wrap(module, "safe_open", lambda original, path, *args, **more: original(self.to_read(path), *args, **more))

    def _cover_tokenizers(self, module: Any) -> None:
        def save(original: Callable[..., None], tokenizer: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            original(tokenizer, self.to_write(path), *args, **kwargs)

        load = module.Tokenizer.from_file
        with contextlib.suppress(TypeError):  # a build whose classes cannot be changed
            wrap(module.Tokenizer, "save", save)
            module.Tokenizer.from_file = staticmethod(lambda path: load(self.to_read(path)))

    def _covered(self, path: Any) -> str:
        """Return the absolute path if it is one to protect."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
            return ""
        full = os.path.abspath(os.fsdecode(path))
        return "" if (full + os.sep).startswith(self._exempt) and not full.startswith(self._project) else full

    def _exists(self, path: str) -> bool:
        try:
            self._lstat(path)
        except (OSError, ValueError):
            return False
        return True

    def _grave(self, full: str) -> str:
        return f"{self._removed}{full}.gone"

    def to_read(self, path: Any) -> Any:
        full = self._covered(path)
        copy = self._written + full
        if not full or not (self._exists(copy) or self._exists(self._grave(full))):
            return path
        is_real_folder = self._exists(full) and stat.S_ISDIR(self._lstat(full).st_mode)
        mirrors = self._exists(copy) and stat.S_ISDIR(self._lstat(copy).st_mode) and self._exists(full)
        return path if (is_real_folder or mirrors) and not self._exists(self._grave(full)) else copy

    def to_write(self, path: Any, *, keep: bool = False) -> Any:
        """Return where a write goes. With `keep`, what the file holds is copied there first."""
        full = self._covered(path)
        if not full:
            return path
        copy, current = self._written + full, self.to_read(path)
        if os.path.isdir(os.path.dirname(full)):  # else the write fails, as it would have
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keep and current != copy and os.path.isdir(full):
            os.makedirs(copy, exist_ok=True)
        elif keep and current != copy and os.path.isfile(full):
            with open(full, "rb") as source, open(f"{copy}.{os.getpid()}", "wb") as target:
                shutil.copyfileobj(source, target)
            os.replace(f"{copy}.{os.getpid()}", copy)
        return copy

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # an opener comes back through os.open
            file = self.to_write(file, keep="w" not in mode) if set(mode) & set("wax+") else self.to_read(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None:
            path = self.to_write(path, keep=not flags & os.O_TRUNC) if flags & _WRITING_FLAGS else self.to_read(path)
        return original(path, flags, *args, **kwargs)

    def _reading(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(path if kwargs.get("dir_fd") else self.to_read(path), *args, **kwargs)

    def _changing(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_write(path, keep=True), *args, **kwargs)

    def _mkdir(self, original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if self._covered(path) and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        original(self.to_write(path), *args, **kwargs)

    def _chdir(self, original: Callable[..., None], path: Any) -> None:
        original(self.to_read(path))

    def _bury(self, full: str) -> None:
        if self._exists(full):
            os.makedirs(os.path.dirname(self._grave(full)), exist_ok=True)
            open(self._grave(full), "w").close()

    def _remove(self, original: Callable[..., None], path: Any, **kwargs: Any) -> None:
        full = self._covered(path)
        if not full or kwargs.get("dir_fd") is not None:
            return original(path, **kwargs)
        os.lstat(path)
        if self._exists(self._written + full):
            original(self._written + full)
        self._bury(full)

    def _rename(self, original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
        full = self._covered(source)
        if full and os.path.isdir(full) and self._exists(full):
            shutil.copytree(source, target)
            return shutil.rmtree(source)
        original(self.to_write(source, keep=True), self.to_write(target), **kwargs)
        if full:
            self._bury(full)

    def _link(self, original: Callable[..., None], source: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        # A link to a real file would let later writes through, so it leads to a copy.
        beside = os.path.dirname(os.fspath(target)) if original.__name__ == "symlink" else ""
        original(self.to_write(os.path.join(beside, source), keep=True), self.to_write(target), *args, **kwargs)

    def _list(self, original: Callable[..., Any], path: Any = ".") -> Any:
        full = self._covered(path)
        if (
            not full
            or isinstance(path, bytes)
            or not any(map(self._exists, (self._written + full, self._removed + full)))
        ):
            return original(path)
        entries = {}
        for folder in (self._written + full, full):
            if self._exists(folder):
                for entry in list(original(folder)):
                    if entry.path == self.to_read(os.path.join(full, entry.name)):
                        entries[entry.name] = _Entry(entry, os.fspath(path))
        return _Listing(list(entries.values()))

    def _list_names(self, original: Callable[..., list[Any]], path: Any = ".") -> list[Any]:
        return [entry.name for entry in os.scandir(path)] if self._covered(path) else original(path)

    def _compiled(self, argument: str, *, writes: bool) -> Callable[..., Any]:
        """Redirect the path argument of a function that opens it in compiled code."""

        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            call = by_name(original, args, kwargs)
            return original(**{**call, argument: (self.to_write if writes else self.to_read)(call[argument])})

        return around
