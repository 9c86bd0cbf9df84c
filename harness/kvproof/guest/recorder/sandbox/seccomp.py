"""Closes Landlock's gaps: modes, owners, times, attributes and flags, and before Linux 6.2 also truncation by name.

A filter sees no paths. So it cannot refuse these calls for the user's files alone, and refusing them everywhere would
break every `cp -p`. They report success and do nothing, unless they carry the mark that `chmod` and `utime` here add.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct
from dataclasses import dataclass

from . import linux


@dataclass(frozen=True)
class _Calls:
    """The numbers of one processor's system calls."""

    architecture: int
    getpid: int
    ioctl: int
    fchmodat: int
    utimensat: int
    other_metadata: tuple[int, ...]  # every other form of chmod, chown, utime, setxattr and removexattr
    truncate: int
    opens: dict[int, int]  # with the position of the flags


_MACHINES = {
    "x86_64": _Calls(
        0xC000003E,
        39,
        16,
        268,
        280,
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261),
        76,
        {2: 1, 257: 2},
    ),
    "aarch64": _Calls(0xC00000B7, 172, 29, 53, 88, (5, 6, 7, 14, 15, 16, 52, 54, 55), 45, {56: 2}),
}
_NEWER_METADATA = (452, 463, 466, 469)  # fchmodat2, setxattrat, removexattrat, file_setattr: alike on all processors
_OPENAT2 = 437
# A file system's ioctl needs no descriptor that is open for writing. Those that pass data in are told by their type:
# flags and versions, as from chattr, or clones and subvolumes, where only a refusal makes `cp` copy instead.
_DIRECTION_AND_TYPE, _PASSES_IN = 0xC000FF00, 0x40000000
_IOCTL_ERRORS = {ord("f"): 0, ord("v"): 0, ord("X"): 0, 0x94: errno.EOPNOTSUPP}
_MARK, _MARK_POSITION = 0x6B767072, 5  # in an argument that these calls do not have

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2


def _instruction(code: int, value: int, *, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, else_skip, value)


def _if_equal(value: int, body: list[bytes]) -> list[bytes]:
    return [_instruction(_IF_EQUAL, value, else_skip=len(body)), *body]


def _answer(action: int) -> list[bytes]:
    return [_instruction(_RETURN, action)]


def _by_argument(position: int, mask: int, actions: dict[int, int], otherwise: int) -> list[bytes]:
    program = [_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * position), _instruction(_AND, mask)]
    for value, action in actions.items():
        program += _if_equal(value, _answer(action))
    return program + _answer(otherwise)


def _calls() -> _Calls:
    if platform.machine() not in _MACHINES:
        raise OSError(f"no system call filter for {platform.machine()}")
    return _MACHINES[platform.machine()]


def install(*, refuse_truncation: bool) -> None:
    calls = _calls()
    rules = {number: _answer(_ERRNO | 0) for number in (*calls.other_metadata, *_NEWER_METADATA)}
    for number in (calls.fchmodat, calls.utimensat):
        rules[number] = _by_argument(_MARK_POSITION, 0xFFFFFFFF, {_MARK: _ALLOW}, _ERRNO | 0)
    answers = {_PASSES_IN | kind << 8: _ERRNO | error for kind, error in _IOCTL_ERRORS.items()}
    rules[calls.ioctl] = _by_argument(1, _DIRECTION_AND_TYPE, answers, _ALLOW)
    if refuse_truncation:
        rules[calls.truncate], rules[_OPENAT2] = _answer(_ERRNO | errno.EACCES), _answer(_ERRNO | errno.ENOSYS)
        for number, flags in calls.opens.items():  # O_RDONLY | O_TRUNC empties a file too
            rules[number] = _by_argument(flags, os.O_ACCMODE | os.O_TRUNC, {os.O_TRUNC: _ERRNO | errno.EACCES}, _ALLOW)
    native = [_instruction(_LOAD, _NUMBER_OFFSET)]
    for number, rule in rules.items():
        native += _if_equal(number, rule)
    program = [_instruction(_LOAD, _ARCHITECTURE_OFFSET), *_if_equal(calls.architecture, native + _answer(_ALLOW))]
    program += _answer(_ERRNO | errno.ENOSYS)  # a 32-bit program's calls have other numbers
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0, label="seccomp")


def _marked(number: int, path: str, argument: object) -> None:
    try:
        linux.call("syscall", number, linux.AT_FDCWD, path, argument, 0, 0, _MARK)
    finally:  # or the mark stays in its register, where the next call would be taken to carry it
        linux.call("syscall", _calls().getpid, 0, 0, 0, 0, 0, 0)


def chmod(path: str, mode: int) -> None:
    """Change a mode in spite of the filter. Only for files in kvproof's own folder."""
    _marked(_calls().fchmodat, path, mode)


def utime(path: str, access_ns: int, change_ns: int) -> None:
    """Change the times in spite of the filter. Only for files in kvproof's own folder."""
    _marked(_calls().utimensat, path, struct.pack("4q", *divmod(access_ns, 10**9), *divmod(change_ns, 10**9)))
