"""Lets Python rename and link where only the sandbox is in the way.

One real file system may lie under several overlays, in a user namespace an overlay cannot rename a real folder, and
Landlock's first version lets nothing change folders. The kernel then answers as it does between two disks. `mv` copies
in that case, and so do these.
"""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from ..patching import replace_references, wrap
from . import linux


def _full(path: Any, folder: int | None) -> str:
    start = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)


def _move(source: str, target: str) -> None:
    beside = os.path.join(os.path.dirname(target), f".kvproof-{os.urandom(6).hex()}")
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    remove: Callable[[str], None] = shutil.rmtree if is_folder else os.unlink
    if is_folder:
        shutil.copytree(source, beside, symlinks=True)
    else:
        shutil.copy2(source, beside, follow_symlinks=False)
    try:
        os.rename(beside, target)
    except OSError:
        remove(beside)
        raise
    remove(source)


def _copy(source: str, target: str) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    shutil.copy2(source, target, follow_symlinks=False)


def bridge(real_mount_points: list[str]) -> None:
    def mount_of(path: str) -> str:
        return max((point for point in real_mount_points if linux.is_within(path, point)), key=len, default="/")

    def around(
        instead: Callable[[str, str], None], original: Callable[..., None], src: Any, dst: Any, **more: Any
    ) -> None:
        try:
            return original(src, dst, **more)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            source, target = _full(src, more.get("src_dir_fd")), _full(dst, more.get("dst_dir_fd"))
            if mount_of(source) != mount_of(target):
                raise
        instead(source, target)

    for name, instead in (("rename", _move), ("replace", _move), ("link", _copy)):
        wrap(os, name, partial(around, instead))
    replace_references([os.rename, os.replace, os.link], in_classes_of=("pathlib",))
