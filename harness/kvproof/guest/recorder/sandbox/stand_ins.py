"""Finds what an overlay cannot copy when the script first changes it, so that stand-ins can be made beforehand.

In a user namespace there are two such kinds: whatever belongs to another user or group, and the entries of a folder
that has a mount somewhere below it. The search spreads from the script's own places, and is bounded. What it does not
reach stays read-only.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import linux

COPIES_MAX_BYTES, _COPIES_MAX_FILES = 256 << 20, 2000
_SEARCH_MAX_ENTRIES, _FOLDER_MAX_ENTRIES, _TREE_MAX_ENTRIES = 30_000, 2000, 200
# Distances from the script's places. A step into a folder counts 1.
_TO_PARENT, _TO_VARIABLES, _NEAR, _TO_ROOT = 4, 5, 8, 10
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


@dataclass
class StandIns:
    folders: set[str] = field(default_factory=set)  # made empty, and merged with the real ones
    copies: set[str] = field(default_factory=set)  # files, and small folders with all that they hold


def imitate(real: str, stand_in: str) -> None:
    """Give a stand-in the real entry's times, and a mode that allows this user what the real one does."""
    status = os.stat(real)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(stand_in, status.st_uid, status.st_gid)
        is_alike = status.st_uid != os.geteuid()
    except OSError:
        is_alike = False
    if not is_alike and os.geteuid() != 0:
        mode = mode & ~stat.S_IRWXU | sum(right << 6 for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(real, right))
    os.chmod(stand_in, mode)
    os.utime(stand_in, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy(real: str, stand_in: str) -> None:
    if os.path.islink(real):
        os.symlink(os.readlink(real), stand_in)
        return
    if os.path.isdir(real):
        os.mkdir(stand_in)
        for name in os.listdir(real):
            copy(os.path.join(real, name), os.path.join(stand_in, name))
    else:
        shutil.copyfile(real, stand_in)
    imitate(real, stand_in)


def _sizes(path: str) -> Iterator[int]:
    """Yield the size of each entry of a tree. Raises `OSError` at one that cannot be copied."""
    status = os.lstat(path)
    is_plain = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    if not (stat.S_ISLNK(status.st_mode) or (is_plain and os.access(path, os.R_OK))):
        raise OSError(path)
    yield status.st_size
    if stat.S_ISDIR(status.st_mode):
        with os.scandir(path) as entries:
            for entry in entries:
                yield from _sizes(entry.path)


def _spread(starts: list[tuple[int, str]], *, upwards: bool) -> Iterator[tuple[int, str, list[os.DirEntry[str]]]]:
    """Yield folders with their distance and their entries, the nearest first."""
    waiting, seen, entries_left = sorted(starts), set(_KERNEL_FOLDERS), _SEARCH_MAX_ENTRIES
    while waiting and entries_left > 0:
        distance, folder = heapq.heappop(waiting)
        if folder in seen:
            continue
        seen.add(folder)
        entries: list[os.DirEntry[str]] = []
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _FOLDER_MAX_ENTRIES))
        entries_left -= len(entries) + 1
        yield distance, folder, entries
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                heapq.heappush(waiting, (distance + 1, entry.path))
        if upwards:
            parent = os.path.dirname(folder)
            heapq.heappush(waiting, (_TO_ROOT if parent == "/" else distance + _TO_PARENT, parent))


def _folder_of(path: str) -> str:
    """Return the nearest folder that exists. Looking for it also wakes an automount."""
    path = os.path.realpath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _may_change(path: str, folder: str) -> bool:
    return os.access(path, os.W_OK) or (os.access(folder, os.W_OK) and not os.stat(folder).st_mode & stat.S_ISVTX)


def _affordable(paths: list[str]) -> Iterator[str]:
    bytes_left, files_left = COPIES_MAX_BYTES, _COPIES_MAX_FILES
    for path in paths:
        with contextlib.suppress(OSError):
            sizes = list(itertools.islice(_sizes(path), _TREE_MAX_ENTRIES + 1))
            if len(sizes) <= min(files_left, _TREE_MAX_ENTRIES) and sum(sizes) <= bytes_left:
                bytes_left, files_left = bytes_left - sum(sizes), files_left - len(sizes)
                yield path


def survey(places: Sequence[str], is_foreign: Callable[[str], bool], *, privileged: bool, scratch: Path) -> StandIns:
    """`places` are paths that the script is likely to use. Call this outside the namespace, where ids are real."""
    starts = [(0, _folder_of(place)) for place in places]
    starts += [(_TO_VARIABLES, _folder_of(value)) for value in os.environ.values() if os.path.isdir(value)]
    starts = [(_TO_ROOT if folder == "/" else distance, folder) for distance, folder in starts]
    never_copied = {str(each) for path in (scratch, *map(Path, linux.mount_points())) for each in (path, *path.parents)}
    rebuilt = {str(folder) for point in linux.mount_points() for folder in Path(point).parents}
    if privileged:  # root's overlay copies anything, so only the shared memory needs stand-ins
        starts, rebuilt = [], set()
    rebuilt.add(linux.SHARED_MEMORY)
    found, wanted = StandIns(), []
    for distance, folder, entries in _spread([*starts, (_TO_PARENT, linux.SHARED_MEMORY)], upwards=not privileged):
        with contextlib.suppress(OSError):
            if os.access(folder, os.W_OK):
                found.folders.update(filter(is_foreign, map(str, (Path(folder), *Path(folder).parents))))
        for entry in entries if distance < _NEAR else []:
            with contextlib.suppress(OSError):
                if folder in rebuilt:
                    is_stuck = distance <= _TO_PARENT and entry.path not in never_copied
                else:
                    is_stuck = not entry.is_dir(follow_symlinks=False) and is_foreign(entry.path)
                if is_stuck and _may_change(entry.path, folder):
                    wanted.append((distance >= _TO_PARENT, -entry.stat(follow_symlinks=False).st_mtime, entry.path))
    # The newest come first, since a script rewrites its outputs and only reads its data.
    found.copies.update(_affordable([path for _, _, path in sorted(wanted)]))
    return found
