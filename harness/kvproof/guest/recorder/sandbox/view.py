"""Builds one run's view of the machine: all files read-only, with overlays above them that take the writes.

Read-only comes first, so a place that no overlay can cover refuses writes, and never lets them through.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from . import linux, stand_ins

_NOT_FILES = ("/proc", "/sys")
_MOUNTED_FILE_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Recipe:
    """What the views of one check have in common."""

    shared: str  # kvproof's own folder: the only one whose writes are real
    staging: str  # an empty folder, on which a view is put together
    mount_points: list[str]
    stand_ins: stand_ins.StandIns
    privileged: bool


class View:
    """Replaces the root of the current mount namespace, for whoever joins that later.

    Writes go below `layers`. The view starts with what was written below `earlier`, another view's layers.
    """

    def __init__(self, recipe: Recipe, layers: str, *, earlier: str = "") -> None:
        self._recipe, self._layers, self._earlier = recipe, layers, earlier
        self._root = os.path.join(recipe.staging, "root")
        self.read_only: list[str] = []  # folders that the user may write to, and that no overlay covers
        linux.mount("tmpfs", recipe.staging, kind="tmpfs")
        linux.mount(None, recipe.staging, flags=linux.MS_UNBINDABLE)  # or the view would hold copies of itself
        os.mkdir(self._root)
        self._show("/")
        self._cover("/")
        for socket in linux.listening_sockets():  # seen through an overlay, a socket has no listener
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(socket).st_mode):
                    self._show(os.path.realpath(socket))
        self._bind(recipe.shared, recipe.shared)
        linux.mount(self._root, "/", flags=linux.MS_MOVE)

    def _bind(self, source: str, path: str) -> None:
        linux.mount(source, self._root + path, flags=linux.MS_BIND | linux.MS_REC)

    def _show(self, path: str) -> None:
        """Put a real file or folder into the view, read-only. A folder that is out of the user's reach is left out."""
        try:
            self._bind(path, path)
        except OSError:
            if path == "/":
                raise
        else:
            linux.make_read_only(self._root + path)

    def _mounts_in(self, folder: str) -> list[str]:
        """Return the outermost mount points below a folder."""
        below = [point for point in self._recipe.mount_points if point != folder and linux.is_within(point, folder)]
        return sorted({point for point in below if not set(map(str, Path(point).parents)).intersection(below)})

    def _cover(self, path: str) -> None:
        """Make a path that is shown read-only take writes, with all that lies below it."""
        if path in _NOT_FILES:
            self._bind(path, path)
        elif path == linux.SHARED_MEMORY and os.access(path, os.W_OK):
            self._rebuild(path)
        elif not os.path.isdir(path):
            self._cover_file(path)
        elif not os.access(path, os.X_OK):
            pass
        elif path == "/dev" or os.statvfs(path).f_flag & os.ST_RDONLY:  # a device is writable on any mount
            for point in self._mounts_in(path):
                if path != "/dev" or point == linux.SHARED_MEMORY:
                    self._cover(point)
        elif self._overlay(path):
            for point in self._mounts_in(path):
                self._show(point)
                self._cover(point)
        elif self._mounts_in(path):  # in a user namespace, a folder with a mount below it cannot be a layer
            self._cover_entries(path)
        elif os.access(path, os.W_OK):
            self.read_only.append(path)

    def _cover_file(self, path: str) -> None:
        is_small = os.path.isfile(path) and os.path.getsize(path) <= _MOUNTED_FILE_MAX_BYTES
        if is_small and path in self._recipe.mount_points and os.access(path, os.R_OK | os.W_OK):
            stand_in = os.path.join(self._layer(path), "file")
            stand_ins.copy(path, stand_in)
            self._bind(stand_in, path)

    def _cover_entries(self, folder: str) -> None:
        if os.access(folder, os.R_OK | os.W_OK):
            self._rebuild(folder)
            return
        # A folder that cannot be listed may still lead to known places.
        known = [*self._recipe.mount_points, *self._recipe.stand_ins.folders, os.getcwd(), self._recipe.shared]
        names = {Path(path).relative_to(folder).parts[:1] for path in known if linux.is_within(path, folder)}
        with contextlib.suppress(PermissionError):
            names = {(name,) for name in os.listdir(folder)}
        for path in sorted(os.path.join(folder, *name) for name in names if name):
            if not os.path.islink(path):
                with contextlib.suppress(FileNotFoundError):
                    self._cover(path)

    def _layer(self, path: str) -> str:
        layer = os.path.join(self._layers, hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
        os.makedirs(layer, exist_ok=True)
        return layer

    def _rebuild(self, folder: str) -> None:
        """Put a folder of our own in a real one's place, with a copy or a mount for each entry."""
        target = self._root + folder
        if folder == linux.SHARED_MEMORY:  # C libraries look for a tmpfs there
            linux.mount("tmpfs", target, kind="tmpfs")
        else:
            rebuilt = os.path.join(self._layer(folder), "rebuilt")
            os.mkdir(rebuilt)
            self._bind(rebuilt, folder)
        for path in (os.path.join(folder, name) for name in os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):  # another program has removed it
                if os.path.islink(path) or path in self._recipe.stand_ins.copies:
                    stand_ins.copy(path, self._root + path)
                    continue
                (Path.mkdir if os.path.isdir(path) else Path.touch)(Path(self._root + path))
                self._show(path)
                self._cover(path)
        stand_ins.imitate(folder, target)

    def _overlay(self, folder: str) -> bool:
        """Return whether the kernel took the folder as an overlay's lower layer."""
        if not self._recipe.privileged and self._mounts_in(folder):
            return False
        layer = self._layer(folder)
        upper, work = os.path.join(layer, "upper"), os.path.join(layer, "work")
        os.mkdir(upper)
        os.mkdir(work)
        self._add_stand_ins(folder, upper)
        if self._earlier:
            _carry_over(os.path.join(self._earlier, os.path.relpath(upper, self._layers)), upper)
        # Given as descriptors, the folders' names need no escaping. `volatile` spares a sync of the whole disk.
        descriptors = [os.open(each, os.O_PATH) for each in (folder, upper, work)]
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*descriptors)
        options += ",volatile,index=off," + ("redirect_dir=on" if self._recipe.privileged else "userxattr")
        try:
            linux.mount("overlay", self._root + folder, kind="overlay", options=options)
        except OSError:
            return False
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return True

    def _add_stand_ins(self, folder: str, upper: str) -> None:
        wanted = self._recipe.stand_ins
        copies = {path for path in wanted.copies if path != folder and linux.is_within(path, folder)}
        folders = {folder, *wanted.folders, *map(os.path.dirname, copies)}
        paths = {str(each) for path in folders for each in (Path(path), *Path(path).parents)}
        made = []
        for path in sorted(each for each in paths | copies if linux.is_within(each, folder)):
            stand_in = os.path.normpath(os.path.join(upper, os.path.relpath(path, folder)))
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                if path in copies:
                    stand_ins.copy(path, stand_in)
                elif os.path.isdir(path):
                    os.makedirs(stand_in, exist_ok=True)
                    made.append((path, stand_in))
        for path, stand_in in made:
            with contextlib.suppress(FileNotFoundError):
                stand_ins.imitate(path, stand_in)


def _carry_over(earlier: str, upper: str) -> None:
    """Copy the folders and plain files of an earlier upper layer that this one lacks."""
    for name in os.listdir(earlier) if os.path.isdir(earlier) else []:
        source, target = os.path.join(earlier, name), os.path.join(upper, name)
        mode, is_new = os.lstat(source).st_mode, not os.path.lexists(target)
        if stat.S_ISDIR(mode):
            if is_new:
                os.mkdir(target)
            _carry_over(source, target)
            stand_ins.imitate(source, target)
        elif is_new and (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            stand_ins.copy(source, target)
