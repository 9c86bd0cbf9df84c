"""Has the kernel refuse all writes of this process and its descendants, but those to kvproof's own folder."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct

from . import linux, seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _MAKE_OR_REMOVE = 1 << 1, 0b1_1111_1111 << 4
_REFER, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3
# What libraries put in the shared memory by themselves: semaphores, and the segments of torch, Python, NCCL and so on.
_SEGMENT = re.compile(r"sem\..*|torch_\d+_\d+(_\d+)?|psm_[0-9a-f]{8}|nccl-\w{6}|cuda\.shm\.[\w.]+|__KMP_REGISTERED_\w+")


def version() -> int:
    return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, label="landlock_create_ruleset")


def users_file_in_shared_memory(scratch: str) -> str:
    """Return a file or folder there that the script could harm, if there is one.

    A loader's workers must create files there, and Landlock cannot allow that while it protects the existing ones.
    """
    for folder, folders, files in os.walk(linux.SHARED_MEMORY):
        folders[:] = [name for name in folders if os.path.join(folder, name) != scratch]
        for path in (os.path.join(folder, name) for name in files + folders):
            with contextlib.suppress(FileNotFoundError):
                is_segment = os.path.isfile(path) and _SEGMENT.fullmatch(os.path.relpath(path, linux.SHARED_MEMORY))
                if not is_segment and (os.lstat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)):
                    return path
    return ""


def _devices() -> list[str]:
    """Return the character devices, and the folders that hold such and no plain file."""
    found = []
    for entry in os.scandir("/dev"):
        mode = entry.stat(follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode) and entry.path != linux.SHARED_MEMORY:
            inside = [os.path.join(folder, name) for folder, _, names in os.walk(entry.path) for name in names]
            if inside and not any(map(os.path.isfile, inside)):
                found.append(entry.path)
        elif stat.S_ISCHR(mode):
            found.append(entry.path)
    return found


def restrict(writable: list[str]) -> None:
    """Allow writes only below these folders, and to devices. This cannot be undone."""
    known = version()
    handled = _WRITE_FILE | _MAKE_OR_REMOVE | (_REFER if known >= 2 else 0) | (_TRUNCATE if known >= 3 else 0)
    rules = dict.fromkeys(["/proc", *_devices()], handled & (_WRITE_FILE | _TRUNCATE))
    rules.update(dict.fromkeys(writable, handled))
    ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", handled), 8, 0, label="landlock_create_ruleset")
    for path, allowed in rules.items():
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, place)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, label="landlock_add_rule")
        os.close(place)
    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0, label="landlock_restrict_self")
    os.close(ruleset)
    seccomp.install(refuse_truncation=not handled & _TRUNCATE)
