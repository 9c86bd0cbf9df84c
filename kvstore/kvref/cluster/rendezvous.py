"""How a job's processes learn their ranks and the servers' addresses: in a folder, at a known address, or by MPI.

Servers listen on ports of the system's choosing and announce them here, so no port is ever picked and then lost.
"""

import contextlib
import math
import os
import socket as system_socket
import threading
import time
from pathlib import Path

import zmq

from kvref.cluster import sockets, wire
from kvref.cluster.job import Job
from kvref.cluster.mpi_world import gather_text
from kvref.cluster.wire import Register, Roster
from kvref.errors import ClusterError, ClusterTimeoutError
from kvref.settings import Settings, chosen_timeout_s

_FOLDER_POLL_MAX_S = 0.05
_ANSWER_LINGER_S = 5.0


def own_host(job: Job) -> str:
    """Return the address for this process's server to listen on: loopback, unless the job spans hosts."""
    if job.folder is None and job.root is None:
        # Every rank must come here, because the question is a collective one.
        spans_hosts = len(set(gather_text(job, system_socket.gethostname()))) > 1
        return job.host or (system_socket.gethostname() if spans_hosts else sockets.LOOPBACK)
    return job.host or (sockets.own_address_towards(job.root[0]) if job.root else sockets.LOOPBACK)


def meet(job: Job, address: str | None, settings: Settings) -> Roster:
    """Announce this process's server, if it has one, and wait for the addresses of all servers."""
    if job.folder is not None:
        return _meet_in_folder(job, Path(job.folder), address, settings)
    if job.root is None:
        return Roster(job.rank or 0, gather_text(job, address or "")[: job.servers])
    if not job.keeps_root:
        return _register(job, job.root, address, settings)
    keeper = threading.Thread(target=Registry(job, settings).run, name="kvref-rendezvous", daemon=True)
    keeper.start()
    roster = _register(job, job.root, address, settings)
    keeper.join()
    return roster


def withdraw(job: Job) -> None:
    """Take a server's announcement back, so that its folder can serve another job."""
    if job.folder is not None:
        with contextlib.suppress(OSError):
            Path(job.folder, f"server-{job.rank}").unlink()


def _meet_in_folder(job: Job, folder: Path, address: str | None, settings: Settings) -> Roster:
    if address is not None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"server-{job.rank}").symlink_to(address)  # appears whole, and never replaces another job's
        except OSError as error:
            raise ClusterError(f"cannot announce server {job.rank}: {error}. Use an empty folder.") from error
    addresses: list[str] = []
    deadline, pause_s = time.monotonic() + settings.progress_timeout_s, 0.001
    while job.role == "worker" and len(addresses) < job.servers:
        try:
            addresses.append(os.readlink(folder / f"server-{len(addresses)}"))
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise ClusterTimeoutError(
                    f"server {len(addresses)} has not come to {folder} in {settings.progress_timeout_s} s"
                ) from None
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.2, _FOLDER_POLL_MAX_S)
        except OSError as error:
            raise ClusterError(f"cannot read the rendezvous folder: {error}") from error
    return Roster(job.rank or 0, addresses)


def _register(job: Job, root: tuple[str, int], address: str | None, settings: Settings) -> Roster:
    place = "{}:{}".format(*root)
    context: sockets.Context = zmq.Context()
    try:
        socket, monitor = sockets.connect(
            context, place, secret=job.secret, liveness_timeout_s=settings.liveness_timeout_s
        )
        chosen_s = chosen_timeout_s(settings, "progress_timeout_s") if job.role == "worker" else None
        entry = Register(wire.PROTOCOL, job.role, job.rank, job.workers, job.servers, address, chosen_s)
        socket.send(wire.encode(entry))
        answer: wire.FromServer = wire.Waiting(settings.progress_timeout_s)
        while isinstance(answer, wire.Waiting):
            # The registry gives up first, if it is there at all, and can then say who is missing.
            timeout_s = answer.left_s + settings.liveness_timeout_s
            if not sockets.readable([socket, monitor], timeout_s):
                raise ClusterTimeoutError(f"nobody answered at the rendezvous {place} within {timeout_s:g} s")
            if not socket.poll(100):
                raise ClusterError(f"the rendezvous {place} hung up. It has ended, or its KVREF_SECRET is not ours.")
            answer = wire.decode_from_server(socket.recv())
    finally:
        context.destroy(linger=0)
    if isinstance(answer, wire.Failure):
        raise answer.as_error()
    if not isinstance(answer, Roster):
        raise ClusterError(f"{place} is not a kvref rendezvous")
    return answer


class Registry:
    """Listens at the job's root address until every process has registered, then tells each the roster.

    It waits for as long as the least patient of the workers that have chosen a progress deadline, or else for its own.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
        assert job.root is not None
        self._job, self._timeout_s = job, float(settings.progress_timeout_s)
        self._deadline, self._follows_worker = time.monotonic() + self._timeout_s, False
        self._due = {"worker": job.workers, "server": 0 if job.servers_in_workers else job.servers}
        self._entries: dict[bytes, Register] = {}
        # Hanging up on a silent process would only cut its own liveness deadline short: its entry stays either way.
        self._listener = sockets.Listener(*job.root, secret=job.secret, liveness_timeout_s=math.inf)

    def run(self) -> wire.Failure | None:
        """Block until all have come or the progress deadline passes. Return what they were told in the latter case."""
        try:
            while len(self._entries) < sum(self._due.values()):
                if time.monotonic() > self._deadline:
                    text = f"the job did not assemble in {self._timeout_s:g} s (progress_timeout_s): {self._lack()}"
                    failure = wire.Failure("timeout", text)
                    for identity in self._entries:
                        self._answer(identity, failure)
                    return failure
                for socket in self._listener.wait(max(0, self._deadline - time.monotonic())):
                    assert isinstance(socket, zmq.Socket)
                    frames = socket.recv_multipart()
                    if socket is self._listener.socket:
                        self._take(frames[0], frames[1])
            self._answer_all()
            return None
        finally:
            self._listener.close(linger_s=_ANSWER_LINGER_S)

    def _ranks(self, role: str) -> list[int | None]:
        return [entry.rank for entry in self._entries.values() if entry.role == role]

    def _lack(self) -> str:
        came = {role: self._ranks(role) for role, due in self._due.items() if due}
        return ", ".join(f"{len(ranks)} of {self._due[role]} {role}s came {ranks}" for role, ranks in came.items())

    def _answer(self, identity: bytes, answer: wire.FromServer) -> None:
        sockets.send_frames(self._listener.socket, [identity, wire.encode(answer)])

    def _take(self, identity: bytes, header: bytes) -> None:
        try:
            entry = wire.decode_from_worker(header)
            if not isinstance(entry, Register):
                raise wire.Malformed("this is a rendezvous, not a server")
            wire.check_same_job(entry, workers=self._job.workers, servers=self._job.servers)
            taken, due = self._ranks(entry.role), self._due.get(entry.role, 0)
            if len(taken) >= due or (entry.rank is not None and (entry.rank in taken or entry.rank >= due)):
                raise wire.Malformed(f"the job has no room for another {entry.role} of rank {entry.rank}")
        except wire.Malformed as error:
            self._answer(identity, wire.Failure("refused", f"the rendezvous refused this process: {error}"))
        else:
            self._entries[identity] = entry
            self._tell_deadline(identity, entry.progress_timeout_s)

    def _tell_deadline(self, newcomer: bytes, chosen_s: float | None) -> None:
        now, told = time.monotonic(), [newcomer]
        if chosen_s is not None and (not self._follows_worker or now + chosen_s < self._deadline):
            self._timeout_s, self._deadline, self._follows_worker = chosen_s, now + chosen_s, True
            told = list(self._entries)
        for identity in told:
            self._answer(identity, wire.Waiting(max(0, self._deadline - now)))

    def _answer_all(self) -> None:
        free = {role: sorted(set(range(due)).difference(self._ranks(role))) for role, due in self._due.items()}
        ranks = {
            who: free[entry.role].pop(0) if entry.rank is None else entry.rank for who, entry in self._entries.items()
        }
        addresses = [address for who in sorted(ranks, key=ranks.__getitem__) if (address := self._entries[who].address)]
        for identity, rank in ranks.items():
            self._answer(identity, Roster(rank, addresses))
