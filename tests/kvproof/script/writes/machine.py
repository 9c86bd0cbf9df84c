"""Runs a command as on another kind of machine: python machine.py TRAIT,... [PATH_TO_REACH ...] -- COMMAND

`user` drops root's rights. `container` forbids namespaces and mounts, as Docker's default does. `old-kernel` hides
Landlock. `no-admin` is root without the right to mount. `volume` mounts a file system on ./data. `own-shm` gives it
an empty /dev/shm, so that no other program's file decides a test. `layered` puts TMPDIR on an overlay, as a container
does.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

NOBODY, TEAM = 65534, 4321
NEW_MOUNTS, BIND_ALL, ALL_PRIVATE = 0x20000, 0x5000, 0x44000
UNSHARE_AND_MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}
LANDLOCK_CREATE_RULESET = 444
libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if getattr(libc, function)(*[os.fsencode(each) if isinstance(each, str | Path) else each for each in wide]):
        raise OSError(ctypes.get_errno(), function)


def forbid(numbers, error):
    program = [(0x20, 0, 0, 0)]
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    call("prctl", 38, 1, 0, 0, 0)
    call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def open_the_way(paths):
    """An interpreter may lie below a folder that only root can enter. Show that folder's entries in an open one."""
    folders = {folder for path in paths for each in (Path(path), Path(path).resolve()) for folder in each.parents}
    for folder in sorted(folders):
        if not folder.stat().st_mode & 0o001:
            real = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")
            call("mount", "tmpfs", folder, "tmpfs", 0, "mode=755")
            for entry in real.iterdir():
                if folder / entry.name in folders or str(folder / entry.name) in paths:
                    (folder / entry.name).mkdir()
                    call("mount", entry, folder / entry.name, None, BIND_ALL, None)


def layer_over(folder):
    lower, owner = os.open(folder, os.O_RDONLY), folder.stat()
    call("mount", "tmpfs", folder, "tmpfs", 0, None)
    layers = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"
    for name in ("upper", "work"):
        os.mkdir(f"{layers}/{name}")
    os.chown(f"{layers}/upper", owner.st_uid, owner.st_gid)
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={layers}/upper,workdir={layers}/work"
    call("mount", "overlay", folder, "overlay", 0, options)


def main():
    dashes = sys.argv.index("--")
    traits, paths, command = sys.argv[1].split(","), sys.argv[2:dashes], sys.argv[dashes + 1 :]
    if os.geteuid() == 0 and {"user", "volume", "own-shm"} & set(traits):
        call("unshare", NEW_MOUNTS)
        call("mount", None, "/", None, ALL_PRIVATE, None)
        if "volume" in traits:
            call("mount", "data", "data", None, BIND_ALL, None)
        if "own-shm" in traits:
            call("mount", "tmpfs", "/dev/shm", "tmpfs", 0, None)
        if "layered" in traits:
            layer_over(Path(os.environ["TMPDIR"]))
        if "user" in traits:
            open_the_way(paths)
            os.setgroups([TEAM])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
    if "no-admin" in traits:
        call("prctl", 24, 21, 0, 0, 0)
    if "container" in traits:
        forbid(UNSHARE_AND_MOUNT[platform.machine()], errno.EPERM)
    if "old-kernel" in traits:
        forbid([LANDLOCK_CREATE_RULESET], errno.ENOSYS)
    os.execv(command[0], command)


main()
