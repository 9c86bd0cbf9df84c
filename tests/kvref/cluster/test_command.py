"""The `kvref` command."""

import importlib.metadata
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvref.__main__ import main

KVREF = [sys.executable, "-m", "kvref"]


def launch(*arguments, cwd=None):
    return subprocess.run([*KVREF, "launch", *arguments], capture_output=True, text=True, timeout=120, cwd=cwd)


def test_launch_runs_each_worker_with_the_scripts_arguments(summing_script):
    done = launch("-n", "3", "-s", "2", summing_script, "dist_device_sync")
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == [f"rank {rank} of 3 has 6 to 6" for rank in range(3)]


def test_a_failing_worker_ends_the_job_with_its_status_and_is_named(script):
    done = launch(
        script("""
        store = kvref.create("dist_sync")
        os._exit(7) if store.rank else store.barrier()
    """)
    )
    assert done.returncode == 7
    assert "worker 1 exited with status 7" in done.stderr and "Worker 1 is lost" in done.stderr


def test_servers_import_the_module_that_registers_an_optimizer(script, tmp_path):
    script(
        """
        import dataclasses

        @kvref.optimizer.register
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Mine(kvref.optimizer.SGD):
            pass
        """,
        "mine.py",
    )
    train = script("""
        import mine
        with kvref.create("dist_sync") as store:
            store.set_optimizer(mine.Mine())
    """)
    assert launch("-n", "1", "--import", "mine", train, cwd=tmp_path).returncode == 0
    refused = launch("-n", "1", train, cwd=tmp_path)
    assert refused.returncode == 1 and "A server refused" in refused.stderr and "'mine'" in refused.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends the children of a killed process")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher_even_a_frozen_one(script, number):
    frozen = script("""
        kvref.init()
        print("joined", flush=True)
        os.kill(os.getpid(), 19)
    """)
    with subprocess.Popen([*KVREF, "launch", "-n", "1", frozen], stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"joined\n"
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        assert len(children) == 2
        launcher.send_signal(number)
        assert select.select([launcher.stdout], [], [], 100)[0], "a child still holds the pipe"
        assert os.read(launcher.stdout.fileno(), 1) == b""


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["launch", "-n", "0", __file__], "from 1 to 4096"), (["launch", "no-such.py"], "no script 'no-such.py'")],
)
def test_a_wrong_command_is_refused(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err


def test_the_version_is_the_distributions(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kvref {importlib.metadata.version('kvproof')}\n"


def test_serve_outside_a_job_says_what_to_set(capsys):
    assert main(["serve"]) == 1
    assert "KVREF_ROLE" in capsys.readouterr().err


def test_each_secret_is_new(capsys):
    assert main(["secret"]) == main(["secret"]) == 0
    first, second = capsys.readouterr().out.split()
    assert first != second and len(first) == 64
