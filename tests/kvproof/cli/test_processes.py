"""However a command ends, it leaves no scratch folder and no process, even one that is stopped or left its session."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest

HANG = """\
import os, pathlib, signal, subprocess, tempfile
        tempfile.mkdtemp()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path(f"{__file__}.hung-{len(parts)}").touch()
        os.kill(os.getpid(), signal.SIGSTOP)"""
STRAY = """\
import subprocess, tempfile, time
tempfile.mkdtemp()
subprocess.Popen(["sleep", "601"], start_new_session=True)
time.sleep(600)"""
ENDINGS = [(os.killpg, signal.SIGHUP), (os.kill, signal.SIGKILL)]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def marked_processes(mark):
    """Return the live processes that have `mark` in their environment."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.fixture
def mark(tmp_path):
    yield (mark := f"mark of {tmp_path}.")
    for pid in marked_processes(mark):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def end(mark, tmp_path_factory):
    """Give a call that starts a command, signals it once `is_ready`, and demands that nothing of it is left."""
    temporary = tmp_path_factory.mktemp("tmp")

    def call(words, is_ready, send, number):
        with subprocess.Popen(
            ["kvproof", *map(str, words)],
            env=os.environ | {"MARK": mark, "TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=heed_signals,
        ) as command:
            try:
                assert wait_until(lambda: is_ready() or command.poll() is not None)
                assert command.poll() is None, command.stdout.read()
                assert len(marked_processes(mark)) >= 5 and any(temporary.iterdir())
                send(command.pid, number)
                output, _ = command.communicate(timeout=240)
            finally:
                command.kill()
        wait_until(lambda: not marked_processes(mark))
        assert (marked_processes(mark), list(temporary.iterdir())) == ([], [])
        assert command.returncode == (-signal.SIGKILL if number == signal.SIGKILL else 130)
        assert number == signal.SIGKILL or "Traceback" not in output
        return output

    return call


def heed_signals():
    """A background job inherits SIGINT ignored, and one under nohup SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def has_strayed(mark):
    with suppress(OSError):
        return any(Path(f"/proc/{pid}/cmdline").read_bytes() == b"sleep\x00601\x00" for pid in marked_processes(mark))


@pytest.mark.parametrize(
    ("jobs", "send", "number"),
    [
        (0, os.killpg, signal.SIGINT),
        (2, os.killpg, signal.SIGINT),
        (2, os.kill, signal.SIGTERM),
        (2, os.killpg, signal.SIGTERM),
        (2, os.killpg, signal.SIGHUP),
        (0, os.killpg, signal.SIGKILL),
        (2, os.kill, signal.SIGKILL),
    ],
)
def test_nothing_outlives_a_hung_run_that_is_ended(project, end, jobs, send, number):
    project.edit_driver("self.values[key] = sum(parts)", HANG)
    project.configure(target="deadline_s = 600")

    def is_hung():
        return len(list(project.folder.glob("*.hung-*"))) == max(jobs, 1)

    output = end(["run", "-n", jobs, "--archive", "archive"], is_hung, send, number)

    if number != signal.SIGKILL:
        assert "The run was interrupted" in output
        assert list(project.verdicts().values()) == ["error"] * 6
        assert not list(project.folder.glob("archive/runs/*"))


@pytest.mark.parametrize(("send", "number"), ENDINGS)
def test_nothing_outlives_a_selftest_that_is_ended(kvproof, end, mark, send, number):
    end(["selftest", "-n", 2], lambda: len(marked_processes(mark)) >= 10, send, number)


@pytest.mark.parametrize(("send", "number"), ENDINGS)
def test_nothing_outlives_a_notebook_that_is_ended(kvproof, end, mark, send, number):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(STRAY, execution_count=1)]), "a.ipynb")
    Path("kvproof.toml").write_text('devices = [1]\nnotebooks = "a.ipynb"\ntargets = []')
    end(["run", "-n", 0], lambda: has_strayed(mark), send, number)


@pytest.mark.frameworks
@pytest.mark.parametrize(("send", "number"), ENDINGS)
def test_nothing_outlives_a_script_that_is_ended(kvproof, end, mark, python_with, send, number):
    Path("train.py").write_text(STRAY)
    words = ["script", "train.py", "--python", python_with("torch==2.13.0", "numpy")]
    end(words, lambda: has_strayed(mark), send, number)


def test_a_hung_cell_fails_at_its_deadline_and_the_next_one_is_judged(kvproof, project, mark):
    project.edit_driver("self.values[key] = sum(parts)", HANG)
    project.configure(target=f'deadline_s = 2\nvariables = {{ MARK = "{mark}" }}')

    assert kvproof("run", "--devices", 2).status == 1
    hung, following = project.record()["results"]
    assert (hung["cause"], hung["plays"]) == ("hung", ["hung", "hung"])
    assert following["verdict"] in ("pass", "fail")  # a loaded machine may miss so short a deadline
    assert not marked_processes(mark)
