"""What workers start neither outlives `kvref launch` nor hides a worker's death."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tests.kvref.cluster.conftest import DEADLINE_S

import kvref
from kvref import errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

# Each of the family holds the launcher's stdout, so that pipe ends only when all have gone.
FAMILY = """
    import signal, subprocess, time

    def fork(work):
        if os.fork() == 0:
            try:
                work()
            finally:
                os._exit(0)

    def stay():
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(100)

    def stay_deaf():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stay()

    kvref.init()
    fork(lambda: (fork(stay), stay()))
    fork(lambda: (os.setsid(), fork(stay_deaf if "deaf" in sys.argv else stay)))
    subprocess.Popen(["sh", "-c", "echo $$; exec sleep 100"], start_new_session=True)
    os.write(1, b"%d\\n" % os.getpid())
    exec(sys.stdin.readline())
"""


@pytest.fixture
def launched(script, tmp_path):
    """Give the launcher of a worker with its family, once all have started. The worker runs a line from stdin."""
    (tmp_path / "tmp").mkdir()
    members = []

    def start(*arguments, prefix=()):
        command = [*prefix, sys.executable, "-m", "kvref", "launch", "-n", "1", script(FAMILY), *arguments]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
        launcher = subprocess.Popen(["env", "--default-signal", *command], **pipes, env=env, process_group=0)
        stack.enter_context(launcher)
        stack.callback(launcher.kill)
        members.extend(os.pidfd_open(int(launcher.stdout.readline())) for _ in range(5))
        return launcher

    with contextlib.ExitStack() as stack:
        yield start
    left = [member for member in members if not select.select([member], [], [], 10)[0]]
    for member in left:
        signal.pidfd_send_signal(member, signal.SIGKILL)
    for member in members:
        os.close(member)
    assert not left and not list((tmp_path / "tmp").iterdir())


def finish(launcher, line="time.sleep(100)"):
    _, complaints = launcher.communicate(line.encode(), timeout=60)
    return launcher.returncode, complaints.decode()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_nothing_outlives_a_launcher_that_gets_a_signal(launched, number):
    launcher = launched()
    launcher.send_signal(number)
    assert finish(launcher) == (-number if number == signal.SIGKILL else 128 + number, "")


def test_nothing_outlives_a_kill_of_the_launchers_group_even_if_it_ignores_sigterm(launched):
    launcher = launched("deaf")
    os.killpg(launcher.pid, signal.SIGKILL)
    assert finish(launcher) == (-signal.SIGKILL, "")


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"], ids=["worker", "keeper"])
def test_nothing_outlives_a_killed_worker(launched, victim):
    status, complaints = finish(launched(), f"os.kill({victim}, 9); time.sleep(100)")
    assert (status, complaints) == (137, "kvref launch: worker 0 was killed by signal 9; ending the job\n")


def test_after_a_good_job_children_may_finish_and_the_rest_are_ended(launched, tmp_path):
    late = f"subprocess.Popen(['sh', '-c', 'sleep 0.5; touch \"$0\"', {str(tmp_path / 'saved')!r}])"
    assert finish(launched(), late) == (0, "kvref launch: ending the processes that worker 0 left running\n")
    assert (tmp_path / "saved").exists()


def test_under_nohup_a_hangup_ends_nothing(launched):
    launcher = launched(prefix=["nohup"])
    os.killpg(launcher.pid, signal.SIGHUP)
    assert finish(launcher, "os._exit(7)")[0] == 7


def test_a_child_that_the_launcher_inherited_is_left_alone(launched, tmp_path):
    noted = tmp_path / "stranger"
    launcher = launched(prefix=["sh", "-c", 'sleep 100 >&- 2>&- & echo $! > "$0"; exec "$@"', noted])
    stranger = os.pidfd_open(int(noted.read_text()))
    try:
        assert finish(launcher, "os.kill(os.getppid(), 9); time.sleep(100)")[0] == 137
        assert "State:\tS" in Path(f"/proc/{int(noted.read_text())}/status").read_text()
    finally:
        signal.pidfd_send_signal(stranger, signal.SIGKILL)
        os.close(stranger)


def test_a_stopped_process_in_the_group_of_a_detached_launcher_is_not_hung_up(script):
    text = """
        import signal, subprocess
        with subprocess.Popen(["sleep", "100"]) as stranger:
            try:
                stranger.send_signal(signal.SIGSTOP)
                os.waitpid(stranger.pid, os.WUNTRACED)
                subprocess.run([sys.executable, "-m", "kvref", "launch", "-n", "1", sys.argv[1]], check=True)
                assert stranger.poll() is None
            finally:
                stranger.kill()
    """
    command = [sys.executable, script(text, "job.py"), script("kvref.create('dist_sync').barrier()")]
    assert subprocess.run(command, start_new_session=True, timeout=DEADLINE_S).returncode == 0


@pytest.mark.parametrize(
    ("victim", "hosted", "named"), [(1, False, "Worker 1 "), (1, True, "Worker 1 "), (0, True, "Server 0 ")]
)
def test_a_forked_child_does_not_hide_its_parents_death(job, victim, hosted, named):
    """No launcher ends the child here, and the progress deadline comes long before that of liveness."""
    until_the_end, held = os.pipe()

    def work(rank):
        os.close(held)
        store = kvref.create("dist_sync", settings={"liveness_timeout_s": 1000, "progress_timeout_s": 60})
        store.barrier()
        if rank != victim:
            while True:
                store.barrier()
        if os.fork() == 0:
            try:
                select.select([until_the_end], [], [], DEADLINE_S)
            finally:
                os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        workers = job(hosted=hosted).start(work)
        outcome = workers[1 - victim].outcome()
    finally:
        os.close(held)
        os.close(until_the_end)
    assert isinstance(outcome, errors.PeerLostError) and str(outcome).startswith(named), outcome


def test_a_fork_leaves_the_job_and_the_scripts_own_sockets_alone(job):
    def work(rank):
        with kvref.create("dist_sync") as store, socket.create_server(("127.0.0.1", 0)) as listener:
            near = socket.create_connection(listener.getsockname())
            far, _ = listener.accept()
            socket.setdefaulttimeout(5)
            if (child := os.fork()) == 0:
                try:
                    near.sendall(b"%d" % socket.getdefaulttimeout())
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            store.barrier()
            return far.recv(1, socket.MSG_DONTWAIT), os.get_blocking(near.fileno())

    assert job(hosted=True).run(work) == [(b"5", True)] * 2
