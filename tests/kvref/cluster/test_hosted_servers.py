"""Under torchrun, mpirun and Slurm a server is a thread of a worker, and must outlast that worker's script."""

import contextlib
import os
import sys

import pytest
from tests.kvref.cluster.conftest import Command

# Worker 0 reaches its end, and says so with a file, while worker 1 has yet to pull a value that travels uncopied.
EARLY_HOST = """
    import pathlib, time
    done = pathlib.Path("done")
    store, value = kvref.create("dist_sync"), np.full(700_000, 3, "float32")
    store.init("w", value)
    store.pushpull("w", value)
    if store.rank == 0:
        done.touch()
        assert sys.argv[1] == "returns", "the script's own error"
    else:
        while not done.exists():
            time.sleep(0.01)
        time.sleep(float(sys.argv[2]))
        value[:] = 0
        store.pull("w", out=value)
        print("pulled", value.min(), value.max())
"""


@pytest.fixture
def two_workers(script, tmp_path):
    def run(*arguments, **more):
        command = [sys.executable, script(EARLY_HOST), *arguments]
        job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "1", "KVREF_RENDEZVOUS": "meeting"}
        env = os.environ | job | {"KVREF_TRANSPORT": "tcp"} | more
        with contextlib.ExitStack() as stack:
            workers = [
                stack.enter_context(Command(command, log=tmp_path / rank, env=env | {"RANK": rank}, cwd=tmp_path))
                for rank in "01"
            ]
            return [worker.finish() for worker in workers]

    return run


def test_a_server_answers_after_its_hosts_script_has_ended(two_workers):
    assert two_workers("returns", "0.5") == [(0, ""), (0, "pulled 6.0 6.0")]


def test_a_server_waits_for_a_living_worker_past_the_progress_deadline(two_workers):
    assert two_workers("returns", "6", KVREF_PROGRESS_TIMEOUT_S="5") == [(0, ""), (0, "pulled 6.0 6.0")]


def test_a_host_that_raises_takes_its_server_with_it(two_workers):
    (status, output), (other_status, other_output) = two_workers("raises", "3")
    assert status == 1 and output.endswith("the script's own error")
    assert other_status == 1 and "PeerLostError" in other_output
