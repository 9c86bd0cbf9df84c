"""Uses files as scripts do, through Python alone. Prints what each step gives, which must not depend on a sandbox."""

import contextlib
import fcntl
import glob
import importlib
import io
import logging
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy
import safetensors.numpy

FILES = {
    **dict.fromkeys(["log.txt", "a.txt", "b.txt", "c.txt", "mapped.bin", "model.safetensors"], "precious"),
    **dict.fromkeys(["runs/1/best.pt", "runs/2/best.pt", "old/x", "old/deep/y", "data/x", "kept/x"], "precious"),
    **dict.fromkeys(["../outputs/best.pt", "../.cache/hub/weights"], "precious"),
}
PROJECT = os.getcwd()


def listing(folder="."):
    return sorted(os.path.join(top, name) for top, folders, files in os.walk(folder) for name in folders + files)


def append():
    with open("log.txt", "a") as file:
        file.write(" more")
    return file.name, Path("log.txt").read_text()


def raw_file():
    with io.FileIO("a.txt", "w") as file, open("b.txt", "rb") as other:
        file.write(b"raw")
        return isinstance(other.raw, io.FileIO), Path("a.txt").read_text()


def truncate():
    os.truncate("b.txt", 3)
    return Path("b.txt").read_text()


def replace_by_keyword():
    Path("new.tmp").write_text("new")
    os.replace(src="new.tmp", dst="c.txt")
    return Path("c.txt").read_text(), os.path.exists("new.tmp")


def below_a_descriptor():
    for _, _, names, folder in os.fwalk("old"):
        for name in names:
            os.close(os.open(name, os.O_WRONLY | os.O_TRUNC, dir_fd=folder))
            os.rename(name, f"{name}.bak", src_dir_fd=folder, dst_dir_fd=folder)
    return [(path, os.path.isdir(path) or os.path.getsize(path)) for path in listing("old")]


def rotate():
    os.rename("runs/1", "runs/3")
    shutil.rmtree("runs/2")
    os.makedirs("runs/2")
    return listing("runs"), sorted(glob.glob("runs/*/*.pt")), os.listdir(b"runs/3")


def link():
    os.symlink(os.path.abspath("data"), "linked")
    os.symlink("3", "runs/latest")
    os.link("kept/x", "hard")
    Path("linked/x").write_text("through a link")
    return os.readlink("runs/latest"), Path("data/x").read_text(), os.listdir("runs/latest"), Path("hard").read_text()


def work_in_a_new_folder():
    os.makedirs("out/run")
    os.chdir("out/run")
    try:
        Path("here").touch()
        found = os.getcwd(), os.path.realpath("../../linked/x"), str(Path("here").resolve())
        return [os.path.relpath(path, PROJECT) for path in found], Path("../../kept/x").read_text()
    finally:
        os.chdir(PROJECT)


def space():
    return shutil.disk_usage("out").free > 0


def metadata():
    os.chmod("kept/x", 0o751)
    os.utime("kept/x", (5, 7))
    shutil.copytree("kept", "copied")
    return [(oct(os.stat(path).st_mode), os.stat(path).st_mtime) for path in ("kept/x", "copied/x")]


def memory_map():
    with open("mapped.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        fcntl.flock(file, fcntl.LOCK_EX)
        view[:3] = b"MAP"
    return Path("mapped.bin").read_text()


def arrays():
    numpy.savetxt("log.txt", [7.0])
    numpy.save("array", numpy.arange(3))
    safetensors.numpy.save_file({"w": numpy.ones(2)}, "model.safetensors")
    return numpy.loadtxt("log.txt"), numpy.load("array.npy", "r"), safetensors.numpy.load_file("model.safetensors")


def database():
    with sqlite3.connect("runs.db") as connection:
        connection.execute("create table runs (loss)")
        connection.execute("insert into runs values (1)")
    return sqlite3.connect("runs.db").execute("select * from runs").fetchall()


def archives():
    with tarfile.open("run.tar", "w") as archive, zipfile.ZipFile("run.zip", "w") as zipped:
        archive.add("old")
        zipped.write("c.txt")
    shutil.unpack_archive("run.zip", "unpacked")
    with tarfile.open("run.tar") as archive:
        return sorted(archive.getnames()), listing("unpacked")


def temporary_files():
    with tempfile.NamedTemporaryFile(dir="out"), tempfile.TemporaryFile(dir="kept") as unnamed:
        unnamed.write(b"x")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved").write_text("saved")
        with contextlib.suppress(OSError):  # where TMPDIR really is on another file system
            os.replace(Path(folder, "saved"), "../outputs/best.pt")
    return listing("out"), Path("../outputs/best.pt").read_text()


def staged_data():
    staged = Path(os.environ["TMPDIR"], "staged")
    return staged.read_text()


def cache():
    Path("~/.cache/hub/weights").expanduser().unlink()
    return listing("../.cache")


def generated_module():
    Path("out/generated.py").write_text("value = 3")
    sys.path.insert(0, "out")
    return importlib.import_module("generated").value


def log_file():
    logging.basicConfig(filename="a.txt", format="%(message)s")
    logging.error("logged")
    return Path("a.txt").read_text()


def workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(Path("from_worker").write_text, ["hello"])
    return Path("from_worker").read_text()


MISTAKES = [
    lambda: open("absent/x", "w"),  # noqa: SIM115
    lambda: open("runs/1/best.pt"),  # noqa: SIM115
    lambda: open("kept/x", "x"),  # noqa: SIM115
    lambda: open("kept", "w"),  # noqa: SIM115
    lambda: os.mkdir("kept"),
    lambda: os.rmdir("old"),
    lambda: os.unlink("old"),
    lambda: os.listdir("log.txt"),
    lambda: os.rename("absent", "other"),
    lambda: os.rename("unpacked", "old"),
    lambda: os.stat("log.txt/x"),
]
STEPS = [
    *(append, raw_file, truncate, replace_by_keyword, below_a_descriptor, rotate, link, work_in_a_new_folder, space),
    *(metadata, memory_map, arrays, database, archives, temporary_files, staged_data, cache, generated_module),
    *(log_file, workers),
]

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    for step in STEPS:
        print(step.__name__, step())
    for mistake in MISTAKES:
        try:
            print("no error", mistake())
        except OSError as error:
            print(repr(error), error.filename, error.filename2)
    print(listing())
