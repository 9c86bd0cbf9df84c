"""Real jobs on this machine: forked processes on loopback, and hosts made of network namespaces."""

import atexit
import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import shutil
import socket
import subprocess
import textwrap
import traceback

import pytest

import kvref
import kvref.cluster
from kvproof.execution.processes import Process, tail
from kvref.cluster.launch import die_with_parent

DEADLINE_S = 600
LAUNCHER_PREFIXES = ("KVREF_", "MXNET_", "DMLC_", "SLURM_", "OMPI_", "PMI_", "RANK", "WORLD_SIZE", "MASTER_")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in [name for name in os.environ if name.startswith(LAUNCHER_PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KVREF_SIMULATED_DEVICES", "1")
    monkeypatch.setenv("KVREF_PROGRESS_TIMEOUT_S", "200")


class Fork:
    """Runs `work` in a child with these variables. `outcome` is what it returned, or the kvref error it raised."""

    def __init__(self, work, variables):
        self._results, sender = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(work, variables, sender))
        self.process.start()
        self.pid = self.process.pid
        sender.close()

    @staticmethod
    def _main(work, variables, sender):
        die_with_parent()
        atexit._clear()
        os.environ.update({name: str(value) for name, value in variables.items()})
        try:
            sender.send(work())
        except kvref.KVRefError as error:
            sender.send(error)
        except (Exception, pytest.fail.Exception):
            sender.send(AssertionError(traceback.format_exc()))
        atexit._run_exitfuncs()

    def outcome(self):
        assert self._results.poll(DEADLINE_S), "a process hangs"
        outcome = self._results.recv()
        if isinstance(outcome, AssertionError):
            raise outcome
        return outcome

    def status(self):
        self.process.join(DEADLINE_S)
        return self.process.exitcode


@pytest.fixture
def fork():
    children = []

    def start(work, variables=None):
        children.append(Fork(work, variables or {}))
        return children[-1]

    yield start
    for child in children:
        child.process.kill()
        child.process.join()


class Job:
    """Servers that are running, and a way to add the workers. With `hosted`, those run the servers, as under Slurm."""

    def __init__(
        self, fork, folder, *, workers=2, servers=1, serve=lambda rank: kvref.cluster.serve(), hosted=False, **settings
    ):
        self.folder, self._fork, self._workers = folder, fork, workers
        self.variables = {"KVREF_RENDEZVOUS": folder, "KVREF_NUM_WORKERS": workers, "KVREF_NUM_SERVERS": servers}
        self.variables |= {f"KVREF_{name.upper()}": value for name, value in settings.items()}
        if hosted:
            self.variables["SLURM_STEP_NUM_TASKS"] = self.variables.pop("KVREF_NUM_WORKERS")
            self.variables["SLURM_STEP_NUM_NODES"] = 1
        self.servers = [self._start("server", rank, serve) for rank in range(0 if hosted else servers)]

    def _start(self, role, rank, work, **more):
        place = {"KVREF_ROLE": role, "KVREF_RANK": rank, "SLURM_PROCID": rank}
        return self._fork(lambda: work(rank), self.variables | place | more)

    def worker(self, rank, work, **variables):
        return self._start("worker", rank, work, **variables)

    def start(self, work):
        return [self.worker(rank, work) for rank in range(self._workers)]

    def run(self, work):
        """Give the outcome of `work(rank)` on each worker, once the whole job has ended well."""
        workers = self.start(work)
        outcomes = [worker.outcome() for worker in workers]
        assert [process.status() for process in workers + self.servers] == [0] * len(workers + self.servers)
        return outcomes


@pytest.fixture
def job(fork, tmp_path):
    numbers = itertools.count()
    return lambda **options: Job(fork, tmp_path / f"job-{next(numbers)}", **options)


@pytest.fixture
def port():
    """A loopback port that nothing else will take: it stays bound here, in a way that lets kvref listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def script(tmp_path):
    """Write a Python file that starts by importing kvref and numpy, and give its path."""

    def write(text, name="script.py"):
        path = tmp_path / name
        path.write_text(f"import os, sys\nimport numpy as np\nimport kvref\n{textwrap.dedent(text)}")
        return str(path)

    return write


@pytest.fixture
def summing_script(script):
    """Each worker prints `rank R of N has T`, where T is the sum of rank + 1. The argument is the store type."""
    return script("""
        with kvref.create(sys.argv[1]) as store:
            total = np.full(700_000, store.rank + 1, "float32")
            store.init("w", total)
            store.pushpull("w", total)
            os.write(1, f"rank {store.rank} of {store.num_workers} has {total.min():g} to {total.max():g}\\n".encode())
    """)


class Host:
    """A network namespace, held by a sleeping process. Its commands cannot see another host's processes."""

    def __init__(self, stack, folder, parent=()):
        own_user = ["--map-root-user"] * (os.geteuid() != 0 and not parent)
        command = [*parent, "unshare", *own_user, "--net", "sh", "-c", "echo && exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("this user cannot make network namespaces")
        self.pid, self._stack, self._folder = holder.pid, stack, folder
        same_user = ["--user", "--preserve-credentials"] * (os.geteuid() != 0)
        self.enter = ["nsenter", f"--target={self.pid}", "--net", *same_user]
        self.prefix = [*self.enter, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # Process ids repeat from one such command to the next, and MPI libraries name their files in /dev/shm and
        # TMPDIR after them. So each command has both to itself.
        self.prefix += ["sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "-"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.enter, "ip", *words.split()], check=True, timeout=DEADLINE_S)

    def start(self, *command, apart=True, **variables):
        log = self._folder / f"log-{len(list(self._folder.glob('log-*')))}"
        env = os.environ | {name: str(value) for name, value in variables.items()}
        env |= {"TMPDIR": "/dev/shm"} if apart else {}
        prefix = self.prefix if apart else self.enter
        return self._stack.enter_context(Command([*prefix, *command], log=log, env=env, cwd=self._folder))

    def run(self, *command, **variables):
        return self.start(*command, **variables).finish()


class Command(Process):
    def finish(self, timeout_s=2 * DEADLINE_S):
        """Give the exit status and the output."""
        status = self.wait(timeout_s)
        output = tail(self.log, max_bytes=10**5)
        assert status is not None, f"it hangs:\n{output}"
        return status, output


@pytest.fixture
def host(tmp_path):
    """A host with nothing but loopback, for launchers that listen on every address."""
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        pytest.skip("hosts are made with ip, nsenter and unshare")
    with contextlib.ExitStack() as stack:
        yield Host(stack, tmp_path)


@pytest.fixture
def hosts(host, tmp_path):
    """Two hosts on a cable, the device `cable`, and on nothing else."""
    other = Host(host._stack, tmp_path, parent=host.enter)
    host.ip(f"link add cable type veth peer name cable netns {other.pid}")
    for number, one in enumerate([host, other], 1):
        one.address = f"10.0.0.{number}"
        one.ip(f"address add {one.address}/24 dev cable")
        one.ip("link set cable up")
    return host, other
