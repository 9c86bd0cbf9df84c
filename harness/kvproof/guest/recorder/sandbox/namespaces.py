"""Gives this process the right to mount: a mount namespace, inside a user namespace unless it has that right."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..patching import replace_references, wrap
from . import linux

_MAY_MAP_ALL = 1 << linux.CAP_SETUID | 1 << linux.CAP_SETGID
# With these, root could unmount the overlay, or reach the real files through another process's entry in /proc.
_WITHHELD = 1 << linux.CAP_SYS_ADMIN | 1 << linux.CAP_SYS_PTRACE
_EVERY_ID = range(2**32 - 1)


def _known_ids(table: str) -> list[range]:
    rows = (map(int, line.split()) for line in Path("/proc/self", table).read_text().splitlines())
    return [range(first, first + count) for first, _, count in rows]


class Identity:
    """Who this process is before it enters. Inside, it has the same ids, and the script has no more rights."""

    def __init__(self) -> None:
        self._capabilities = linux.capabilities()
        self._may_mount = bool(self._capabilities >> linux.CAP_SYS_ADMIN & 1)
        self._users, self._groups = _known_ids("uid_map"), _known_ids("gid_map")
        self._memberships = {*os.getgroups(), os.getegid()}
        self._maps_all = self._may_mount or self._capabilities & _MAY_MAP_ALL == _MAY_MAP_ALL
        if not self._maps_all:
            self._users, self._groups = ([range(own, own + 1)] for own in (os.geteuid(), os.getegid()))
        self.privileged = self._may_mount and self._users == [_EVERY_ID]  # root of the machine, not of a namespace

    def is_foreign(self, path: str) -> bool:
        """Say whether a file names a user or group that the namespace does not know. An overlay cannot copy those."""
        if self._users == self._groups == [_EVERY_ID]:
            return False
        status = os.lstat(path)
        if not any(status.st_uid in ids for ids in self._users):
            return True
        if not any(status.st_gid in ids for ids in self._groups):
            return True
        try:
            return any(name.startswith("system.posix_acl") for name in os.listxattr(path, follow_symlinks=False))
        except OSError:  # the file system has no attributes
            return False

    def unshare(self) -> None:
        """Needs a process with one thread. Afterwards, no mount passes to or from the rest of the machine."""
        if not self._may_mount:
            self._unshare_user()
        linux.call("unshare", linux.CLONE_NEWNS)
        linux.mount(None, "/", flags=linux.MS_REC | linux.MS_PRIVATE)

    def drop_rights(self) -> None:
        linux.keep_capabilities(self._capabilities & ~_WITHHELD)

    @property
    def unmapped_groups(self) -> list[int]:
        return [] if self._maps_all else sorted(self._memberships)

    def _unshare_user(self) -> None:
        """Only a process that stays outside may map more than one id, so a child writes the maps."""
        process, (unshared, tell) = Path("/proc", os.readlink("/proc/self")), os.pipe()
        child = os.fork()
        if not child:
            status = 1
            try:
                os.close(tell)
                if os.read(unshared, 1):
                    self._write_maps(process)
                    status = 0
            finally:
                os._exit(status)
        try:
            linux.call("unshare", linux.CLONE_NEWUSER)
            os.write(tell, b"!")
        finally:
            os.close(tell)
            os.close(unshared)
            _, status = os.waitpid(child, 0)
        if status:
            raise OSError("the user's ids cannot be mapped into a user namespace")

    def _write_maps(self, process: Path) -> None:
        if not self._maps_all:
            (process / "setgroups").write_text("deny")
        for table, known in (("uid_map", self._users), ("gid_map", self._groups)):
            (process / table).write_text("".join(f"{ids.start} {ids.start} {ids.stop - ids.start}\n" for ids in known))


def bridge_groups(memberships: list[int]) -> None:
    """The namespace knows only the user's first group. Giving a file to another of theirs then does nothing."""

    def around(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            owner = dict(zip(("uid", "gid"), args[1:])) | kwargs
            if owner["uid"] not in (-1, os.geteuid()) or owner["gid"] not in memberships:
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), error.filename) from None

    for name in ("chown", "lchown", "fchown"):
        wrap(os, name, around)
    replace_references([os.chown, os.lchown, os.fchown], in_classes_of=())


def current() -> int:
    """Return a descriptor of this thread's mount namespace, which keeps that alive."""
    return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def join(namespace: int, folder: str) -> None:
    """Move this thread to a mount namespace, and to a folder there."""
    linux.call("unshare", linux.CLONE_FS)  # a library may have started threads, which share the working folder
    linux.call("setns", namespace, linux.CLONE_NEWNS)
    os.chdir(folder)
