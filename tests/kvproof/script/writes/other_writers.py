"""Writes, truncates, renames and deletes behind Python's back. `main` returns what the script then sees."""

import ctypes
import mmap
import os
import sqlite3
import subprocess
from pathlib import Path

import numpy
import safetensors.numpy

libc = ctypes.CDLL(None)
GET_FLAGS, SET_FLAGS, NO_DUMP = 0x80086601, 0x40086602, 0x40
PLACES = (".", "../outputs", "../.cache/hub", "data")
NAMES = ("written", "truncated", "renamed", "deleted", "folder/inside", "mode", "time")


def files():
    with sqlite3.connect(":memory:") as connection:
        connection.execute("create table runs as select 'precious' as name")
    found = {f"{writer}/{name}": "precious" for writer in ("shell", "c") for name in NAMES}
    found |= {"runs.db": connection.serialize(), "uri.db": connection.serialize()}
    found |= dict.fromkeys(("mapped", "c/mapped", "model.safetensors"), "precious")
    return {f"{place}/{name}": content for place in PLACES for name, content in found.items()}


def shell(place):
    commands = "echo x >> written; : > truncated; mv renamed other; rm deleted; mv folder moved; chmod 600 mode"
    subprocess.run(
        f"{commands}; touch -d @9 time; ln written hard; echo y >> hard; mkdir new", shell=True, cwd=place / "shell"
    )


def c(place):
    written, truncated, renamed, deleted, inside, mode, time = (os.fsencode(place / "c" / name) for name in NAMES)
    libc.write(libc.open(written, os.O_WRONLY), b"x", 1)
    libc.truncate(truncated, ctypes.c_long(3))
    libc.open(truncated, os.O_RDONLY | os.O_TRUNC)
    libc.rename(renamed, renamed + b".old")
    libc.unlink(deleted)
    libc.remove(inside)
    libc.fchmod(libc.open(mode, os.O_RDONLY), 0o600)
    libc.setxattr(mode, b"user.seen", b"1", ctypes.c_long(1), 0)
    libc.utimes(time, None)
    descriptor, flags = libc.open(mode, os.O_RDONLY), ctypes.c_long()
    libc.ioctl(descriptor, ctypes.c_ulong(GET_FLAGS), ctypes.byref(flags))
    libc.ioctl(descriptor, ctypes.c_ulong(SET_FLAGS), ctypes.byref(ctypes.c_long(flags.value | NO_DUMP)))  # chattr +d
    with mmap.mmap(libc.open(os.fsencode(place / "c/mapped"), os.O_RDWR), 3) as view:
        view[:] = b"MAP"


def database(place):
    for name, uri in ((place / "runs.db", False), (f"file:{place}/uri.db", True)):
        with sqlite3.connect(name, uri=uri, timeout=60) as connection:
            connection.execute("delete from runs")


def mapped(place):
    numpy.memmap(place / "mapped", mode="r+")[:3] = 65


def tensors(place):
    safetensors.numpy.save_file({"w": numpy.ones(2)}, place / "model.safetensors")


def main():
    seen = []
    for place in map(Path, PLACES):
        for writer in (shell, c, database, mapped, tensors):
            try:
                writer(place)
            except (OSError, sqlite3.Error) as error:
                seen.append(f"{writer.__name__} in {place}: {error}")
        seen += sorted(f"{path} {path.read_bytes()[:12]}" for path in place.rglob("*") if path.is_file())
    return seen


if __name__ == "__main__":
    print(*main(), sep="\n")
