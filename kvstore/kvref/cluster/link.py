"""A worker's connections to the servers, and its two deadlines."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec
import zmq

from kvref.cluster import pipes, shared_memory, sockets, wire
from kvref.cluster.client import Call, Client
from kvref.cluster.job import Job
from kvref.cluster.pipes import Pipes
from kvref.cluster.wire import Answer, Failure, FromWorker, Host, Roster, Status
from kvref.errors import ClusterError, PeerLostError, StateError
from kvref.settings import Settings

_FIRST_PROBE_S, _LAST_PROBE_S = 0.05, 1.0
_GREETING_MIN_S = 10.0
_IN_DOUBT = " The call may have taken effect in part, and the store can only be closed now."

Reply = TypeVar("Reply", bound=wire.FromServer)


class Link:
    """Connected to every server once the constructor returns. They use `chosen_liveness_s`, or else their own."""

    def __init__(self, job: Job, roster: Roster, settings: Settings, *, chosen_liveness_s: float | None) -> None:
        self.rank, self.workers, self.addresses = roster.rank, job.workers, roster.servers
        self.is_open = True
        self.open_stores: set[int] = set()
        self.away_timeout_s: float | None = None
        """How long servers are to wait for this worker once it has left, if longer than they would."""
        self._process, self._secret = os.getpid(), job.secret
        self._liveness_timeout_s = settings.liveness_timeout_s
        self._progress_timeout_s = settings.progress_timeout_s
        self._lock = threading.RLock()  # a signal handler runs on the thread that may hold it
        self._is_in_call = False
        self._lost: Failure | None = None
        self._client = Client(self.rank, job.servers, send=lambda *message: self.send(*message), stage=self._stage)
        self._pipes: list[Pipes | None] = [None] * job.servers
        self._context: sockets.Context = zmq.Context()
        try:
            pairs = [self._connect(address) for address in self.addresses]
            self._sockets, self._monitors = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            shares = settings.transport == "auto"
            hello = wire.Hello(wire.PROTOCOL, self.rank, job.workers, job.servers, shares, chosen_liveness_s)
            welcomes = self._greet_all(hello)
            self.slots = [shared_memory.attach(one.slots, one.shelf) if one.slots else None for one in welcomes]
            for server, welcome in enumerate(welcomes):
                if self.slots[server] and welcome.pipes:
                    self._pipes[server] = pipes.attach(welcome.pipes)
            self._polled: list[sockets.Source] = [*filter(None, self._pipes), *self._sockets, *self._monitors]
        except BaseException:
            self._release()
            raise

    def _connect(self, address: str) -> tuple[sockets.Socket, sockets.Socket]:
        return sockets.connect(self._context, address, secret=self._secret, liveness_timeout_s=self._liveness_timeout_s)

    def send(self, server: int, message: FromWorker, arrays: Sequence[Host] = ()) -> None:
        """Every message of a worker leaves here. Sending one twice is harmless."""
        header, pipe = wire.encode(message), self._pipes[server]
        if arrays or pipe is None or isinstance(message, wire.Leave) or not pipe.send(header):
            sockets.send_frames(self._sockets[server], [header, *wire.frames_of(arrays)])

    def _stage(self, server: int, sequence: int, arrays: Sequence[Host]) -> bool:
        slots = self.slots[server]
        return slots is not None and slots.write(sequence, arrays)

    def exchange(self, store: int, calls: Iterable[Call], *, progress_timeout_s: float) -> None:
        """Block until every call has been answered. Whatever it raises, the store has failed on every worker."""
        if os.getpid() != self._process:
            raise StateError("This store belongs to the process from which this one was forked.")
        with self._lock:
            self._require_no_call()
            if not self.is_open:
                raise StateError("This store was closed by kvref.shutdown().")
            if self._lost is not None:
                raise self._lost.as_error()
            try:
                self._is_in_call = True
                self.open_stores.add(store)
                self._client.start(store, calls)
                self._wait(progress_timeout_s)
            except BaseException as error:
                self._client.abort(Failure("refused", f"Worker {self.rank} was interrupted by {error!r:.300}."))
                raise
            finally:
                failure, self._is_in_call = self._client.failure, False
            if failure is not None:
                raise Failure(failure.cause, failure.text + _IN_DOUBT).as_error()

    def _require_no_call(self) -> None:
        if self._is_in_call:
            raise StateError(
                "This worker is in the middle of another call on a distributed store. "
                "Have a signal handler set a flag, and act on it between steps."
            )

    def close_store(self, store: int, *, quietly: bool) -> None:
        """Tell every server, whatever the others answer. Unless `quietly`, raise the store's failure if it has one."""
        if not self.is_open or os.getpid() != self._process:
            return
        answers: list[Answer] = []
        calls = [Call(s, wire.Close(), (), lambda answer, _: answers.append(answer)) for s in range(len(self._sockets))]
        with contextlib.suppress(*[ClusterError] * quietly):
            timeout_s = self._liveness_timeout_s if quietly else self._progress_timeout_s
            try:
                self.exchange(store, calls, progress_timeout_s=timeout_s)
            finally:
                self.open_stores.discard(store)
            for answer in answers:
                if answer.failure is not None:
                    raise answer.failure.as_error()

    def _wait(self, progress_timeout_s: float) -> None:
        client, pause_s = self._client, _FIRST_PROBE_S
        last_news = last_probe = time.monotonic()
        while not client.is_done():
            ready = sockets.readable(self._polled, min(pause_s, _LAST_PROBE_S, progress_timeout_s))
            if ready and self._read(ready[0]):
                last_news = last_probe = time.monotonic()
                pause_s = _FIRST_PROBE_S
            elif (now := time.monotonic()) - last_news > progress_timeout_s:
                text = f"Nothing has happened for {progress_timeout_s:g} s (progress_timeout_s): {client.reason()}."
                client.abort(Failure("timeout", text))
            elif now - last_probe >= pause_s:
                # Probes must not fill a busy server's queue: it would stop reading heartbeats too, and seem dead.
                pause_s = 2 * pause_s if client.awaits_status() else min(2 * pause_s, _LAST_PROBE_S)
                client.probe()
                last_probe = now

    def _read(self, source: sockets.Source) -> bool:
        """Take what has come from one source, and return whether it moved the calls on."""
        if isinstance(source, Pipes):
            server = self._pipes.index(source)
            return any([self._take(server, header, ()) for header in source.receive()])  # noqa: C419  # take them all
        if source not in self._sockets:
            self._lost = self._loss(source)
            self._client.abort(self._lost, whole_job=True)
            return True
        header, *frames = sockets.receive_frames(source)
        return self._take(self._sockets.index(source), header.bytes, frames)

    def _take(self, server: int, header: bytes, frames: Sequence[zmq.Frame]) -> bool:
        message = wire.decode_from_server(header)
        if isinstance(message, Answer):
            slots = self.slots[server] if message.in_slot else None
            arrays = slots.read_answer(message) if slots else wire.arrays_of(message.arrays, frames)
            return self._client.answered(server, message, arrays)
        if isinstance(message, Status):
            self._client.told(server, message)
        elif isinstance(message, wire.Abort):
            self._client.told_of_failure(message)
        elif isinstance(message, Failure):
            self._client.abort(message)
        return False

    def _loss(self, monitor: sockets.Socket) -> Failure:
        server = self._monitors.index(monitor)
        return Failure(
            "lost",
            f"Server {server} at {self.addresses[server]} is lost: its process has ended, or has been frozen "
            f"or cut off for {self._liveness_timeout_s:g} s (liveness_timeout_s).",
        )

    def _send_to_all(self, message: wire.Hello | wire.Leave) -> float:
        """Give the time by which the replies are due."""
        for server in range(len(self._sockets)):
            self.send(server, message)
        return time.monotonic() + max(self._liveness_timeout_s, _GREETING_MIN_S)

    def _greet_all(self, hello: wire.Hello) -> list[wire.Welcome]:
        welcomes, deadline = [], self._send_to_all(hello)
        for server in range(len(self._sockets)):
            try:
                welcomes.append(self._welcome_from(server, hello, deadline))
            except PeerLostError as error:
                self._client.abort(Failure("lost", str(error)), whole_job=True)
                self._leave(for_good=True, lost=server)
                raise
        return welcomes

    def _welcome_from(self, server: int, hello: wire.Hello, deadline: float) -> wire.Welcome:
        due: tuple[type[wire.Welcome | wire.Redirect], ...] = wire.Welcome, wire.Redirect
        reply = self._reply_from(server, due, deadline)
        if isinstance(reply, wire.Welcome):
            return reply
        self._sockets[server].disable_monitor()
        self._monitors[server].close()
        self._sockets[server].close()
        host = self.addresses[server].rpartition(":")[0]
        self._sockets[server], self._monitors[server] = self._connect(f"{host}:{reply.port}")
        self.send(server, msgspec.structs.replace(hello, was_redirected=True))
        return self._reply_from(server, (wire.Welcome,), deadline)

    def _leave(self, *, for_good: bool, lost: int | None = None) -> None:
        """Even after a loss: the other servers must hear its cause before they see this connection end."""
        deadline = self._send_to_all(wire.Leave(self.rank, for_good, self.away_timeout_s))
        for server in range(len(self._sockets)):
            if server != lost:
                with contextlib.suppress(ClusterError):
                    self._reply_from(server, (wire.Farewell,), deadline)

    def _reply_from(self, server: int, due: tuple[type[Reply], ...], deadline: float) -> Reply:
        socket, monitor = self._sockets[server], self._monitors[server]
        while (left_s := deadline - time.monotonic()) > 0:
            ready = sockets.readable([socket, monitor], left_s)
            if ready and ready[0] is monitor:
                break
            reply = wire.decode_from_server(socket.recv_multipart()[0]) if ready else None
            if isinstance(reply, due):
                return reply
            if isinstance(reply, Failure):
                raise reply.as_error()
        text = (
            f"Server {server} at {self.addresses[server]} does not answer. It has ended, or has another KVREF_SECRET."
        )
        raise Failure("lost", text).as_error()

    def close(self, *, for_good: bool) -> None:
        """Close this worker's stores and its connections. A server that cannot be told is no error."""
        with self._lock:
            self._require_no_call()
            self.is_open = False
            try:
                self._leave(for_good=for_good)
            finally:
                self._release()

    def _release(self) -> None:
        opened, self._pipes, self.slots = self._pipes, [None] * len(self._pipes), []
        for pipe in filter(None, opened):
            pipe.close()
        self._context.destroy(linger=0)
