"""A scratch folder goes however its owner ends, whatever is in it, and takes nothing else with it."""

import os
import signal
import subprocess
import sys
import time

import pytest

from kvproof.execution.scratch import scratch_folder

OWNER = """
import os, sys, time
from kvproof.execution.processes import Process
from kvproof.execution.scratch import scratch_folder

with scratch_folder() as folder:
    (folder / "work/work/deep").mkdir(parents=True)
    (folder / "work/work/deep/file").touch()
    (folder / "work/link").symlink_to(sys.argv[1])
    os.link(sys.argv[1] + "/file", folder / "work/hard-link")
    for name, mode in [("work/work/deep", 0o500), ("work/work", 0), ("work", 0o500)]:
        (folder / name).chmod(mode)
    writer = ["sh", "-c", 'while :; do mkdir -p "$0/again"; done', folder]
    with Process(writer, log=folder / "log"):
        while not (folder / "again").exists():
            time.sleep(0.01)
        print("ready", flush=True)
        sys.stdin.read()
"""
# Root without its capabilities is held to a folder's mode, as a plain user is.
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL])
def test_the_folder_goes_however_its_owner_ends(tmp_path, number):
    temporary, theirs = tmp_path / "tmp with a $space", tmp_path / "theirs"
    temporary.mkdir()
    theirs.mkdir(mode=0o755)
    (theirs / "file").touch(mode=0o400)
    with subprocess.Popen(
        [*WITHOUT_CAPABILITIES, sys.executable, "-c", OWNER, theirs],
        env=os.environ | {"TMPDIR": str(temporary)},
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as owner:
        assert owner.stdout.readline() == b"ready\n"
        assert len(list(temporary.iterdir())) == 1
        if number:
            os.killpg(owner.pid, number)
    deadline = time.monotonic() + (30 if number else 0)
    while any(temporary.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(temporary.iterdir()) == []
    assert [path.stat().st_mode & 0o777 for path in (theirs, theirs / "file")] == [0o755, 0o400]


def test_the_folder_is_private_and_its_path_resolved(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "link"))
    with scratch_folder() as folder:
        assert folder.parent == tmp_path.resolve() / "real"
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()
