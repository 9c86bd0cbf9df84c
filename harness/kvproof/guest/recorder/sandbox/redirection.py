"""Sends Python's file functions through a `Shadow`."""

from __future__ import annotations

import _io
import builtins
import contextlib
import errno
import io
import os
import posix
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..patching import after_import, replace_references, wrap
from . import compiled, seccomp
from .shadow import Entry, Shadow, error, mode_of, real

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _Listed:
    """An `os.DirEntry` that gives its path as the script knows it."""

    def __init__(self, entry: Any, name: Any, path: Any) -> None:
        self._entry, self.name, self.path = entry, name, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Listing(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open(
    original: Callable[..., Any],
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    return original(file, mode, buffering, encoding, errors, newline, closefd, opener or _opener)


class _AnyFileIO(type(io.FileIO)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _io.FileIO) if cls is FileIO else bool(super().__instancecheck__(value))


class FileIO(io.FileIO, metaclass=_AnyFileIO):
    __wrapped__ = io.FileIO

    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _naming_the_scripts_paths(paths: int, around: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return around(original, *args, **kwargs)
    except OSError as problem:
        named = [*args, *(kwargs[name] for name in ("path", "src", "dst") if name in kwargs)][:paths]
        for field, path in zip(("filename", "filename2"), named):
            setattr(problem, field, os.fspath(path) if isinstance(path, os.PathLike) else path)
        raise


def _cover_numpy(module: Any) -> None:
    """`savetxt` and `loadtxt` take `open` from a table that is filled at import."""
    table = getattr(getattr(module, "_file_openers", None), "_file_openers", {})
    table[None] = open


class Redirection:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        arounds: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("stat", "statvfs", "pathconf", "chdir", "getxattr", "listxattr"), self._read),
            **dict.fromkeys(("lstat", "readlink"), partial(self._read, follow=False)),
            **dict.fromkeys(("mkdir", "mkfifo", "mknod"), self._create),
            **dict.fromkeys(("chown", "setxattr", "removexattr"), self._change),
            **dict.fromkeys(("unlink", "remove"), partial(self._remove, folder=False)),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("getcwd", "getcwdb"), self._getcwd),
            "lchown": partial(self._change, follow_symlinks=False),
            "rmdir": partial(self._remove, folder=True),
            "fchmod": lambda original, fd, mode: self._chmod(original, fd, mode),
            **{name: getattr(self, f"_{name}") for name in ("access", "chmod", "link", "listdir", "open")},
            **{name: getattr(self, f"_{name}") for name in ("scandir", "symlink", "truncate", "utime")},
        }
        for name, around in arounds.items():
            paths = 2 if name in ("rename", "replace", "link", "symlink") else 1
            wrap(os, name, partial(_naming_the_scripts_paths, paths, around), posix)  # imports use `posix` and `_io`
            for able in _ABILITIES:
                if getattr(real, name) in able:
                    able.add(getattr(os, name))
        wrap(io, "open", _open, builtins, _io)
        wrappers = [FileIO, io.open, *(getattr(os, name) for name in arounds)]
        replace_references(wrappers, in_classes_of=("glob", "pathlib", "tempfile"))
        after_import("numpy.lib._datasource", _cover_numpy)
        compiled.redirect(shadow)

    def _find(self, path: Any, keywords: dict[str, Any], *, follow: bool = True) -> Entry:
        """Take from `keywords` those that say how the path is to be walked."""
        follow = keywords.pop("follow_symlinks", follow)
        return self._shadow.find(path, folder=keywords.pop("dir_fd", None), follow=follow)

    def _read(self, original: Callable[..., Any], path: Any, *args: Any, follow: bool = True, **keywords: Any) -> Any:
        if path is None or isinstance(path, int):
            return original(path, *args, **keywords)
        found = self._shadow.find(
            path, folder=keywords.pop("dir_fd", None), follow=keywords.get("follow_symlinks", follow)
        )
        return original(_like(path, found.current), *args, **keywords)

    def _access(self, original: Callable[..., bool], *args: Any, **keywords: Any) -> bool:
        with contextlib.suppress(OSError):
            return bool(self._read(original, *args, **keywords))
        return False

    def _getcwd(self, original: Callable[[], Any]) -> Any:
        folder = original()
        return _like(folder, self._shadow.known_as(os.fsdecode(folder)))

    def _open(self, original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, **keywords: Any) -> int:
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self._find(path, keywords, follow=not (is_new or flags & os.O_NOFOLLOW))
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            place = self._shadow.to_change(entry)
        elif is_new:
            place = self._shadow.to_create_new(entry)
        elif flags & _WRITING and (flags & os.O_CREAT or mode_of(entry.current)):
            place = self._shadow.to_write(entry, keep=not flags & os.O_TRUNC)
        else:
            place = entry.current
        return original(place, flags, mode, **keywords)

    def _truncate(self, original: Callable[..., None], path: Any, length: int) -> None:
        """Go through a descriptor, since on old kernels the filter refuses all truncation by name."""
        descriptor = os.dup(path) if isinstance(path, int) else os.open(path, os.O_WRONLY)
        try:
            original(descriptor, length)
        finally:
            os.close(descriptor)

    def _create(self, original: Callable[..., None], path: Any, *args: Any, **keywords: Any) -> None:
        original(self._shadow.to_create_new(self._find(path, keywords, follow=False)), *args, **keywords)

    def _symlink(self, original: Callable[..., None], src: Any, dst: Any, *args: Any, **keywords: Any) -> None:
        self._create(partial(original, src), dst, *args, **keywords)

    def _link(self, original: Callable[..., None], src: Any, dst: Any, **keywords: Any) -> None:
        source = self._shadow.find(src, folder=keywords.get("src_dir_fd"), follow=False)
        target = self._shadow.find(dst, folder=keywords.get("dst_dir_fd"), follow=False)
        original(self._shadow.to_change(source), self._shadow.to_create_new(target))

    def _rename(self, _: object, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        find = partial(self._shadow.find, follow=False)
        self._shadow.rename(find(src, folder=src_dir_fd), find(dst, folder=dst_dir_fd))

    def _remove(self, original: Callable[..., None], path: Any, *, folder: bool, **keywords: Any) -> None:
        self._shadow.remove(self._find(path, keywords, follow=False), original, folder=folder)

    def _to_change(self, path: Any, keywords: dict[str, Any]) -> str | None:
        """Return the copy whose mode, owner or times are to change. Links, devices and pipes are left alone."""
        entry = self._find(path, keywords)
        if not mode_of(entry.current) and not isinstance(path, int):
            raise error(errno.ENOENT)
        is_special = entry.copy == entry.path and entry.path.startswith(("/proc/", "/sys/", "/dev/"))
        is_left = is_special or not mode_of(entry.current) or os.path.islink(entry.path)
        return None if is_left else self._shadow.to_change(entry)

    def _change(self, original: Callable[..., None], path: Any, *args: Any, **keywords: Any) -> None:
        copy = self._to_change(path, keywords)
        if copy:
            original(copy, *args, **keywords)

    def _chmod(self, _: object, path: Any, mode: int, **keywords: Any) -> None:
        self._change(seccomp.chmod, path, mode, **keywords)

    def _utime(self, _: object, path: Any, times: Any = None, *, ns: Any = None, **keywords: Any) -> None:
        ns = ns or [round(seconds * 1e9) for seconds in times or [time.time()] * 2]
        self._change(seccomp.utime, path, *ns, **keywords)

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        path = "." if path is None else path if isinstance(path, int) else os.fspath(path)
        folder = self._shadow.find(path)
        if folder.path == folder.copy:
            return original(path)
        listed = []
        for name, entry in self._shadow.entries(folder).items():
            known = _like(path, name)
            listed.append(_Listed(entry, known, known if isinstance(path, int) else os.path.join(path, known)))
        return _Listing(listed)

    def _listdir(self, original: Callable[..., Any], path: Any = None) -> list[Any]:
        return [_like(path, name) for name in self._shadow.entries(self._shadow.find("." if path is None else path))]


def _like(given: Any, path: str) -> Any:
    """Python answers in bytes when it is asked in bytes."""
    return os.fsencode(path) if isinstance(given, bytes) else path
