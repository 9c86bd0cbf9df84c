"""The Linux calls and tables that Python's `os` lacks. Each call raises `OSError` if the kernel refuses it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
from pathlib import Path

CLONE_FS, CLONE_NEWNS, CLONE_NEWUSER = 0x200, 0x20000, 0x10000000
MS_BIND, MS_MOVE, MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x20000, 0x40000
CAP_SETGID, CAP_SETUID, CAP_SYS_PTRACE, CAP_SYS_ADMIN = 6, 7, 19, 21
AT_FDCWD = -100
SHARED_MEMORY = os.path.realpath("/dev/shm")

_AT_RECURSIVE, _MOUNT_ATTR_RDONLY, _SYS_MOUNT_SETATTR = 0x8000, 1, 442
_PR_CAPBSET_DROP = 24
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def call(function: str, *arguments: object, label: str = "") -> int:
    """Call the C library. Integers are passed at full width, and text as a file name."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if isinstance(each, str) else each
        for each in arguments
    ]
    result: int = getattr(_libc, function)(*converted)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{label or function}: {os.strerror(number)}")
    return result


def mount(source: str | None, target: str, *, kind: str | None = None, flags: int = 0, options: str = "") -> None:
    call("mount", source, target, kind, flags, options or None, label=f"mount {kind}" if kind else "mount")


def make_read_only(mount_point: str) -> None:
    """Make a mount read-only, with all mounts below it."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    arguments = (AT_FDCWD, mount_point, _AT_RECURSIVE, attributes, len(attributes))
    call("syscall", _SYS_MOUNT_SETATTR, *arguments, label="mount_setattr")


def mount_points() -> list[str]:
    """Return where something is mounted, each folder before those inside it."""
    escaped = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n") if line)
    return sorted({os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), each)) for each in escaped})


def listening_sockets() -> set[str]:
    """Return the paths to which Unix sockets are bound."""
    with contextlib.suppress(OSError):
        return set(map(os.fsdecode, re.findall(rb"(?m) \d+ (/.*)$", Path("/proc/net/unix").read_bytes())))
    return set()


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def capabilities() -> int:
    """Return this thread's effective capabilities, one bit each."""
    sets = (ctypes.c_uint32 * 6)()
    call("capget", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), sets)
    return int(sets[0] | sets[3] << 32)


def keep_capabilities(kept: int) -> None:
    """Give up all other capabilities, so that no program started later regains them either."""
    for number in range(capabilities().bit_length()):
        if not kept >> number & 1:
            call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
    low, high = kept & 0xFFFFFFFF, kept >> 32
    call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)(low, low, 0, high, high, 0))
