"""However a run ends, none of its processes goes on: not one that is stopped, nor one that left its session."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

HANG = """\
import os, pathlib, signal, subprocess
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path(f"{__file__}.hung-{len(parts)}").touch()
        os.kill(os.getpid(), signal.SIGSTOP)"""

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


@pytest.mark.parametrize(
    ("jobs", "send", "number"),
    [
        (0, os.killpg, signal.SIGINT),
        (2, os.killpg, signal.SIGINT),
        (2, os.kill, signal.SIGTERM),
        (0, os.killpg, signal.SIGKILL),
        (2, os.kill, signal.SIGKILL),
    ],
)
def test_no_process_outlives_a_hung_run_that_is_ended(project, mark, jobs, send, number):
    project.edit_driver("self.values[key] = sum(parts)", HANG)
    project.configure(target="deadline_s = 600")
    run = subprocess.Popen(
        ["kvproof", "run", "-n", str(jobs), "--archive", "archive"],
        env=os.environ | {"MARK": mark},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    assert wait_until(lambda: len(list(project.folder.glob("*.hung-*"))) == max(jobs, 1))
    assert len(marked_processes(mark)) >= 5

    send(run.pid, number)
    output, _ = run.communicate(timeout=240)

    assert wait_until(lambda: not marked_processes(mark))
    if number != signal.SIGKILL:
        assert run.returncode == 130
        assert "The run was interrupted" in output
        assert "Traceback" not in output
        assert list(project.verdicts().values()) == ["error"] * 6
        assert not list(project.folder.glob("archive/runs/*"))


def test_a_hung_cell_fails_at_its_deadline_and_the_next_one_is_judged(kvproof, project, mark):
    project.edit_driver("self.values[key] = sum(parts)", HANG)
    project.configure(target=f'deadline_s = 2\nvariables = {{ MARK = "{mark}" }}')

    assert kvproof("run", "--devices", 2).status == 1
    hung, following = project.record()["results"]
    assert (hung["cause"], hung["plays"]) == ("hung", ["hung", "hung"])
    assert following["verdict"] in ("pass", "fail")  # a loaded machine may miss so short a deadline
    assert not marked_processes(mark)
