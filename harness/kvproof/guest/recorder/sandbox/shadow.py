"""A scratch tree laid over the real files, for when the kernel offers no overlay.

`written/` holds a copy of each entry that has changed, at its full path. `removed/` holds a mark for each real entry
that is hidden, with all below it. All state is on disk, since the processes of a run share it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from . import linux, seccomp

_MAX_LINKS = 40
_UNFINISHED = ".kvproof-copy-"
_KERNEL_FOLDERS = ("/proc", "/sys")
real = SimpleNamespace(**vars(os))  # as they are before the redirection


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mode_of(path: str) -> int:
    """Return 0 for an entry that is not there."""
    try:
        return int(real.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return 0


@dataclass(frozen=True)
class Entry:
    path: str  # as the script knows it: full, and through no link
    copy: str  # where its changes go
    is_hidden: bool = False

    @property
    def shows_real(self) -> bool:
        return self.copy != self.path and not self.is_hidden and bool(mode_of(self.path))

    @property
    def current(self) -> str:
        """Where it is read from. A real folder stands for itself, since its copy may hold only some entries."""
        mode = mode_of(self.copy)
        return self.path if (not mode or stat.S_ISDIR(mode)) and self.shows_real else self.copy

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(mode_of(self.current))


class Shadow:
    """Entries below `exempt` are changed in place. `shared` holds no link, so its paths are not even looked at."""

    def __init__(self, folder: str, *, shared: str, exempt: list[str]) -> None:
        self._written, self._removed = os.path.join(folder, "written"), os.path.join(folder, "removed")
        self._shared, self._exempt = shared, exempt
        for each in (self._written, self._removed):
            os.makedirs(each, exist_ok=True)

    def known_as(self, path: str) -> str:
        return path[len(self._written) :] or "/" if linux.is_within(path, self._written) else path

    def _mark(self, path: str) -> str:
        return f"{self._removed}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def inside(self, folder: Entry, name: str) -> Entry:
        path = os.path.join(folder.path, name)
        is_device = linux.is_within(path, "/dev") and not linux.is_within(path, linux.SHARED_MEMORY)
        if is_device or any(linux.is_within(path, each) for each in self._exempt):
            return Entry(path, path)
        return Entry(path, self._written + path, folder.is_hidden or bool(mode_of(self._mark(path))))

    def find(self, path: Any, *, folder: int | None = None, follow: bool = True) -> Entry:
        """Walk a path as the kernel would. `path` may be a descriptor, or relative to the descriptor `folder`."""
        text = real.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path)
        if not text:
            raise error(errno.ENOENT)
        if not text.startswith("/"):
            text = os.path.join(real.getcwd() if folder is None else real.readlink(f"/proc/self/fd/{folder}"), text)
        if linux.is_within(text, self._shared):
            return Entry(text, text)
        follow = follow or text.endswith("/")
        walked, links = [Entry("/", self._written)], 0
        waiting = [name for name in reversed(self.known_as(text).split("/")) if name]
        while waiting:
            if not walked[-1].is_folder:
                raise error(errno.ENOTDIR if mode_of(walked[-1].current) else errno.ENOENT)
            name = waiting.pop()
            if name in (".", ".."):
                walked = walked if name == "." else walked[:-1] or walked
                continue
            entry = self.inside(walked[-1], name)
            if entry.path in _KERNEL_FOLDERS:  # their links lead to open files, and cannot be read as paths
                whole = os.path.join(entry.path, *reversed(waiting))
                return Entry(whole, whole)
            if not ((waiting or follow) and stat.S_ISLNK(mode_of(entry.current))):
                walked.append(entry)
                continue
            links += 1
            if links > _MAX_LINKS:
                raise error(errno.ELOOP)
            target = real.readlink(entry.current)
            walked = walked[:1] if target.startswith("/") else walked
            waiting += [name for name in reversed(target.split("/")) if name]
        return walked[-1]

    def entries(self, folder: Entry) -> dict[str, Any]:
        """Return the `os.DirEntry` of each name in a folder."""
        with real.scandir(folder.current) as listing:
            found = {each.name: each for each in listing}
        if folder.current != folder.copy and mode_of(folder.copy):
            found = {name: each for name, each in found.items() if not self.inside(folder, name).is_hidden}
            with real.scandir(folder.copy) as listing:
                found.update((each.name, each) for each in listing if not each.name.startswith(_UNFINISHED))
        return found

    def to_create(self, entry: Entry) -> str:
        """Return where an entry is made, replaced or removed, if the user may do that."""
        folder, copy = os.path.dirname(entry.path), os.path.dirname(entry.copy)
        if entry.copy != entry.path:
            if not entry.is_hidden and mode_of(folder) and not real.access(folder, os.W_OK):
                raise error(errno.EACCES)
            self._make_folders(copy)
        return entry.copy

    def to_create_new(self, entry: Entry) -> str:
        if mode_of(entry.current):
            raise error(errno.EEXIST)
        return self.to_create(entry)

    def to_write(self, entry: Entry, *, keep: bool = True) -> str:
        """Return where a file is written. With `keep`, what it holds is copied there first."""
        if entry.current == entry.copy:
            return entry.copy if mode_of(entry.copy) else self.to_create(entry)
        if not stat.S_ISREG(mode_of(entry.path)):
            return entry.path
        if not real.access(entry.path, os.W_OK):
            raise error(errno.EACCES)
        return self.to_change(entry, keep=keep)

    def to_change(self, entry: Entry, *, keep: bool = True) -> str:
        """Return the entry's copy, which is made if need be. That of a folder starts empty."""
        if entry.current != entry.copy:
            self._make_folders(entry.copy if entry.is_folder else os.path.dirname(entry.copy))
            if not entry.is_folder:
                self._copy(entry, keep)
        return entry.copy

    def _make_folders(self, folder: str) -> None:
        if not mode_of(folder):
            self._make_folders(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                real.mkdir(folder)

    def _copy(self, entry: Entry, keep: bool) -> None:
        status, unfinished = real.lstat(entry.path), f"{os.path.dirname(entry.copy)}/{_UNFINISHED}{os.urandom(8).hex()}"
        if stat.S_ISLNK(status.st_mode):
            real.symlink(real.readlink(entry.path), unfinished)
        else:
            with contextlib.ExitStack() as stack:
                target = real.open(unfinished, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(status.st_mode))
                stack.callback(os.close, target)
                if keep and status.st_size:
                    source = real.open(entry.path, os.O_RDONLY)
                    stack.callback(os.close, source)
                    while os.sendfile(target, source, None, 1 << 30):
                        pass
            seccomp.utime(unfinished, status.st_atime_ns, status.st_mtime_ns)
        with contextlib.suppress(FileExistsError):  # another rank was first
            real.link(unfinished, entry.copy, follow_symlinks=False)
        real.unlink(unfinished)

    def _hide(self, entry: Entry) -> None:
        if entry.shows_real:
            os.close(real.open(self._mark(entry.path), os.O_WRONLY | os.O_CREAT, 0o600))

    def remove(self, entry: Entry, remove: Callable[[str], None], *, folder: bool) -> None:
        if not entry.shows_real:
            return remove(entry.copy)
        if entry.is_folder != folder:
            raise error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.entries(entry):
            raise error(errno.ENOTEMPTY)
        if mode_of(self.to_create(entry)):
            remove(entry.copy)
        self._hide(entry)

    def _copy_whole(self, entry: Entry) -> None:
        self.to_change(entry)
        if entry.is_folder and entry.shows_real:
            for name in self.entries(entry):
                self._copy_whole(self.inside(entry, name))

    def rename(self, source: Entry, target: Entry) -> None:
        if not mode_of(source.current):
            raise error(errno.ENOENT)
        if source.path == target.path:
            return
        if mode_of(target.current) and source.is_folder != target.is_folder:
            raise error(errno.ENOTDIR if source.is_folder else errno.EISDIR)
        if target.is_folder and self.entries(target):
            raise error(errno.ENOTEMPTY)
        places = self.to_create(source), self.to_create(target)
        self._copy_whole(source)
        real.rename(*places)
        self._hide(source)
        self._hide(target)
