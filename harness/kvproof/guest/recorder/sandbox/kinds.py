"""The kinds of protection. Making one applies it to this process, for good.

The processes of one job form a group. They see each other's writes, and no other group's.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvproof.guest.protocol.script import Protected, Shelter

from . import landlock, linux, namespaces, shelter, stand_ins
from .view import Recipe, View

_TEMPORARY_MAX_ENTRIES = 2000


class Sandbox:
    """Holds nothing back but new temporary files, which a script that is stopped midway would leave behind."""

    kind = "off"
    shows_all_writes = False

    def __init__(self, scratch: Path) -> None:
        self._shared, self._layers = scratch / "shared", scratch / "layers"
        self._layers.mkdir(exist_ok=True)
        self._real_temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self._folders: dict[str, Path] = {}  # of each group
        self.learnt: dict[str, Any] = {}  # keywords that spare the next one of this kind some work

    def describe(self, problems: dict[str, str]) -> Protected:
        return Protected(self.kind, problems)

    def prepare(self, groups: Iterable[str], *, kept: Container[str] = ()) -> None:
        """Discard what the last groups wrote, but for those that are `kept`, and make a place for each new one."""
        for group in [group for group in self._folders if group not in kept]:
            shutil.rmtree(self._folders.pop(group), ignore_errors=True)
        for group in set(groups) - self._folders.keys():
            self._folders[group] = self._new_folder()
            self._furnish(group)

    def enter(self, group: str) -> Shelter:
        """Call this in a new process of the group. Each new interpreter below it must apply the result."""
        needed = self._enter(group)
        shelter.apply(needed)
        return needed

    def hide(self, paths: list[str]) -> None:
        """Take these out of the view that this process has entered. Only where the kernel guards the real ones."""
        for path in paths if self.kind in ("overlay", "landlock") else ():
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.remove(path)

    def _enter(self, group: str) -> Shelter:
        _use_for_temporary_files(self._folders[group] / "tmp")
        return Shelter()

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="", dir=self._layers))

    def _furnish(self, group: str) -> None:
        """The folder for temporary files shows what the real one holds, since jobs stage their data there."""
        folder = self._folders[group] / "tmp"
        folder.mkdir()
        with contextlib.suppress(OSError), os.scandir(self._real_temporary) as entries:
            for entry in itertools.islice(entries, _TEMPORARY_MAX_ENTRIES):
                (folder / entry.name).symlink_to(entry.path)


def _use_for_temporary_files(folder: Path) -> None:
    os.environ["TMPDIR"], tempfile.tempdir = str(folder), None


class Redirected(Sandbox):
    """Sends the writes of Python, and of the compiled functions that it knows, to a scratch tree."""

    kind = "redirection"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self._writable = [str(self._shared), str(self._layers), linux.SHARED_MEMORY]
        _use_for_temporary_files(self._new_folder())  # for the libraries that the server imports

    def _enter(self, group: str) -> Shelter:
        super()._enter(group)
        # Triton has a compiler write to its cache, and loads the result. Neither can be redirected.
        os.environ["TRITON_CACHE_DIR"] = str(self._folders[group] / "triton")
        return Shelter(str(self._folders[group]), str(self._shared), self._writable)


class Landlocked(Redirected):
    """Has the kernel refuse whatever is not redirected."""

    kind = "landlock"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self._in_shared_memory = landlock.users_file_in_shared_memory(str(scratch))
        if self._in_shared_memory or not os.path.isdir(linux.SHARED_MEMORY):
            self._writable.remove(linux.SHARED_MEMORY)
        landlock.restrict(self._writable)

    def _enter(self, group: str) -> Shelter:
        needed = super()._enter(group)
        if landlock.version() == 1:  # it lets nothing move between two folders
            return replace(needed, mount_points=linux.mount_points())
        return needed

    def describe(self, problems: dict[str, str]) -> Protected:
        return Protected(self.kind, problems, in_shared_memory=self._in_shared_memory)


class Overlaid(Sandbox):
    """Gives each group a mount namespace in which overlays take all writes. The server has one too."""

    kind = "overlay"
    shows_all_writes = True

    def __init__(
        self, scratch: Path, places: list[str], *, in_memory: bool = False, surveyed: list[list[str]] | None = None
    ) -> None:
        super().__init__(scratch)
        self._identity, self._cwd = namespaces.Identity(), os.getcwd()
        privileged = self._identity.privileged
        if surveyed is None:
            wanted = stand_ins.survey(places, self._identity.is_foreign, privileged=privileged, scratch=scratch)
        else:
            wanted = stand_ins.StandIns(*map(set, surveyed))
        self.learnt = {"surveyed": [sorted(wanted.folders), sorted(wanted.copies)]}
        staging = scratch / "staging"
        staging.mkdir(exist_ok=True)
        self._identity.unshare()
        self._recipe = Recipe(str(self._shared), str(staging), linux.mount_points(), wanted, privileged)
        if in_memory:
            linux.mount("tmpfs", str(self._layers), kind="tmpfs")
        self._real, self._own_layers = namespaces.current(), str(self._new_folder())
        self._own, self._read_only = self._build(self._own_layers)
        self._views: dict[str, int] = {}
        namespaces.join(self._own, self._cwd)
        for folder in self._read_only:
            if linux.is_within(self._cwd, folder):
                raise OSError(f"the file system of {folder} cannot lie under one")

    def describe(self, problems: dict[str, str]) -> Protected:
        return Protected(self.kind, problems, read_only=self._read_only)

    def prepare(self, groups: Iterable[str], *, kept: Container[str] = ()) -> None:
        for group in [group for group in self._views if group not in kept]:
            os.close(self._views.pop(group))
        namespaces.join(self._real, self._cwd)
        super().prepare(groups, kept=kept)
        namespaces.join(self._own, self._cwd)

    def _enter(self, group: str) -> Shelter:
        namespaces.join(self._views[group], self._cwd)
        for namespace in (self._real, self._own, *self._views.values()):
            os.close(namespace)
        self._identity.drop_rights()
        return Shelter(mount_points=self._recipe.mount_points, unmapped_groups=self._identity.unmapped_groups)

    def _furnish(self, group: str) -> None:
        self._views[group], _ = self._build(str(self._folders[group]), earlier=self._own_layers)

    def _build(self, layers: str, *, earlier: str = "") -> tuple[int, list[str]]:
        """Return a new view's namespace, and the folders in it that refuse writes."""
        linux.call("unshare", linux.CLONE_NEWNS)
        view, namespace = View(self._recipe, layers, earlier=earlier), namespaces.current()
        namespaces.join(self._real, self._cwd)
        return namespace, view.read_only
