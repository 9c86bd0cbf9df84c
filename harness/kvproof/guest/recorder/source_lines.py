"""Tells the user's own code from libraries, and names the line of it that is running."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

RECORDER = os.path.dirname(os.path.abspath(__file__))
GUEST = os.path.dirname(RECORDER) + os.sep  # all of kvproof's code that can be on a script's stack
# kvproof reads the stacks of an interpreter that has died, and so has to know another's standard library too.
_STANDARD = re.compile(re.escape(sysconfig.get_paths()["stdlib"] + os.sep) + r"|.*/lib(64)?/python3\.\d+t?/")
_COMMUNICATING = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/")
_WAITING = (os.path.join(RECORDER, "groups.py"), "_wait_for_collective")
_START = os.getcwd()
own_folders: list[str] = []  # the user's code even if it is installed, as with `-m package.train`


@functools.lru_cache(maxsize=None)
def is_users(file: str) -> bool:
    if file.startswith(("<", GUEST)):
        return False
    installed = bool(_STANDARD.match(file)) or "site-packages" in file or "dist-packages" in file
    return not installed or file.startswith(tuple(own_folders))


@functools.lru_cache(maxsize=None)
def is_plumbing(file: str) -> bool:
    """Say whether code is kvproof's, or the standard library's."""
    return file.startswith(("<", GUEST)) or (bool(_STANDARD.match(file)) and "-packages" not in file)


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=None)
def short(file: str) -> str:
    """Return a path from site-packages, the starting folder or the script's, where the file lies below one."""
    if "-packages" + os.sep in file:
        return printable(file.rpartition("-packages" + os.sep)[2])
    roots = [os.path.join(folder, "") for folder in (_START, *map(os.path.dirname, own_folders))]
    return printable(next((file[len(root) :] for root in roots if file.startswith(root)), file))


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames that are not the recorder's, innermost first."""
    frame = frame or sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(GUEST):
            yield frame
        frame = frame.f_back


def users_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if is_users(frame.f_code.co_filename))


def place(frame: FrameType | None) -> str:
    return f"{short(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def site() -> str:
    """Return the innermost line of the user's code, such as "train.py:41"."""
    return place(next(users_frames(), None))


def called_by_user() -> bool:
    """Say whether the patched function that asks was called straight from the user's code."""
    return is_users(next(frames()).f_code.co_filename)


def is_at_the_users_call() -> bool:
    """Say whether the user's code has called what is running, directly or through the standard library."""
    files = (frame.f_code.co_filename for frame in frames())
    return is_users(next((file for file in files if not is_plumbing(file)), "<"))


def called_by_torch() -> bool:
    return str(next(frames()).f_globals.get("__name__")).partition(".")[0] == "torch"


def calling_library() -> str:
    """Return the package that the user's code called to get here, such as "transformers"."""
    inner = list(itertools.takewhile(lambda frame: not is_users(frame.f_code.co_filename), frames()))
    return str(inner[-1].f_globals.get("__name__", "")).partition(".")[0] if inner else ""


class Position(NamedTuple):
    stack: list[str]  # the user's lines and the innermost library line, outermost first
    site: str
    communicating: bool


def position(stack: list[tuple[str, int, str]]) -> Position:
    """Describe a stack of files, lines and functions, which is given outermost first."""
    listed = [(file, line, name) for file, line, name in stack if not file.startswith((GUEST, "<"))]
    shown = [frame for frame in listed[:-1] if is_users(frame[0])] + listed[-1:]
    return Position(
        [f"{short(file)}:{line} in {name}" for file, line, name in shown],
        next((f"{short(file)}:{line}" for file, line, _ in shown[::-1] if is_users(file)), ""),
        _is_communicating(stack),
    )


def _is_communicating(stack: list[tuple[str, int, str]]) -> bool:
    """Say whether the innermost code is torch's for a collective, or waits for one that was started earlier."""
    for file, _, name in reversed(stack):
        if is_users(file):
            return False
        if (file, name) == _WAITING or any(part in file for part in _COMMUNICATING):
            return True
    return False
