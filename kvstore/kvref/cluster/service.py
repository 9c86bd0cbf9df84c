"""Puts a server's state machine behind a socket, and tells it when a worker's connection ends."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence

import numpy as np
import zmq

from kvref.cluster import pipes, shared_memory, sockets, wire
from kvref.cluster.job import Job
from kvref.cluster.pipes import Pipes
from kvref.cluster.server import Outgoing, Server
from kvref.cluster.shelf import Shelf
from kvref.cluster.wire import Answer, Failure, FromServer, Hello, Host, Leave, Malformed, Register, Request, Welcome
from kvref.errors import ClusterError
from kvref.settings import Settings

_LOG = logging.getLogger("kvref")
_REFUSALS_LOGGED_MAX = 10
_LAST_WORDS_LINGER_S = 1.0
_STOP_LATENCY_S = 0.5


@dataclasses.dataclass
class _Peer:
    rank: int
    identity: bytes
    descriptor: int
    slots: shared_memory.Slots | None
    offer: wire.Offer | None
    liveness_timeout_s: float = Settings.liveness_timeout_s
    pipes: Pipes | None = None
    uses_pipes: bool = False


class Service:
    """Listens from the moment the constructor returns, and answers while `run` runs."""

    def __init__(self, job: Job, host: str, settings: Settings) -> None:
        self.listener = sockets.Listener(host, 0, secret=job.secret, liveness_timeout_s=settings.liveness_timeout_s)
        self._shelf: Shelf | None = None
        self._shelf_offer: wire.Offer | None = None
        if settings.transport == "auto":
            self._shelf, self._shelf_offer = shared_memory.create_shelf()
        self.server = Server(workers=job.workers, servers=job.servers, empty=(self._shelf or np).empty)
        self.refusals = 0
        self._settings = settings
        self._patience_s = settings.progress_timeout_s  # or a longer one that a worker names as it leaves
        self._is_stopped = False
        self._by_identity: dict[bytes, _Peer] = {}
        self._by_rank: dict[int, _Peer] = {}
        self._by_pipes: dict[Pipes, _Peer] = {}
        self._connections: set[int] = set()

    def run(self) -> None:
        """Serve until every worker has gone for good, or none has been connected for the progress deadline."""
        alone_since = time.monotonic()
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                while len(self.server.gone) < self.server.workers and not self._is_stopped:
                    patience_s = self._patience_s
                    if not self._by_rank and (patience_s := alone_since + patience_s - time.monotonic()) <= 0:
                        return
                    attended = bool(self._by_rank)
                    self._step(min(patience_s, _STOP_LATENCY_S))
                    if attended and not self._by_rank:
                        alone_since = time.monotonic()
        finally:
            self.close()

    def stop(self) -> None:
        """Have `run` return soon, from any thread."""
        self._is_stopped = True

    def close(self) -> None:
        for peer in list(self._by_rank.values()):
            self._forget(peer)
        if self._shelf_offer is not None:
            os.close(self._shelf_offer.descriptor)
        self.listener.close(linger_s=_LAST_WORDS_LINGER_S)

    def _step(self, timeout_s: float) -> None:
        for source in self.listener.wait(timeout_s, self._by_pipes):
            if isinstance(source, Pipes):
                self._drain(self._by_pipes.get(source))
            elif source is self.listener.monitor:
                self._note_connections()
            else:
                sender, header, *frames = sockets.receive_frames(source)
                self._drain(self._by_identity.get(sender.bytes))  # what it said before it left comes first
                self._take_or_refuse(sender.bytes, header, frames)
        if self._shelf is not None:
            self._shelf.tidy()

    def _drain(self, peer: _Peer | None) -> None:
        if peer is not None and peer.pipes is not None:
            for header in peer.pipes.receive():
                peer.uses_pipes = True
                self._take_or_refuse(peer.identity, header, ())

    def _take_or_refuse(self, identity: bytes, header: bytes | zmq.Frame, frames: Sequence[zmq.Frame]) -> None:
        try:
            self._take(identity, header, frames)
        except Malformed as error:
            self._refuse(identity, error)

    def _note_connections(self) -> None:
        for event, descriptor in sockets.events(self.listener.monitor):
            if event == zmq.EVENT_ACCEPTED:
                self._connections.add(descriptor)
                continue
            self._connections.discard(descriptor)
            for peer in [peer for peer in self._by_rank.values() if peer.descriptor == descriptor]:
                self._lose(peer)

    def _lose(self, peer: _Peer) -> None:
        self._forget(peer)
        text = (
            f"Worker {peer.rank} is lost: its process has ended, or has been frozen or cut off for "
            f"{peer.liveness_timeout_s:g} s (liveness_timeout_s)."
        )
        self._deliver(self.server.lose(peer.rank, text))

    def _forget(self, peer: _Peer) -> None:
        del self._by_identity[peer.identity], self._by_rank[peer.rank]
        if peer.offer is not None:
            os.close(peer.offer.descriptor)
        if peer.pipes is not None:
            del self._by_pipes[peer.pipes]
            peer.pipes.close()

    def _take(self, identity: bytes, header: bytes | zmq.Frame, frames: Sequence[zmq.Frame]) -> None:
        message = wire.decode_from_worker(header if isinstance(header, bytes) else header.bytes)
        peer = self._by_identity.get(identity)
        if isinstance(message, Hello):
            if isinstance(header, bytes):
                raise Malformed("a greeting must come through the socket")
            self._greet(peer, identity, message, header)
        elif peer is None and isinstance(message, Leave):
            self._say(identity, wire.Farewell())
        elif peer is None or isinstance(message, Register) or message.rank != peer.rank:
            raise Malformed("its sender has not joined the job under that rank")
        elif isinstance(message, Leave):
            self._patience_s = max(self._patience_s, message.progress_timeout_s or 0)
            self._forget(peer)
            self._deliver(self.server.leave(peer.rank, for_good=message.for_good))
            self._say(identity, wire.Farewell())
        else:
            arrays = self._arrays(peer, message, frames) if isinstance(message, Request) else ()
            self._deliver(self.server.receive(message, arrays))

    def _arrays(self, peer: _Peer, request: Request, frames: Sequence[zmq.Frame]) -> Sequence[Host]:
        if request.in_slot:
            if peer.slots is None or frames:
                raise Malformed("it names shared memory that it does not have or does not use")
            return peer.slots.read(request.sequence, request.arrays)
        if (size_bytes := sum(map(len, frames))) > wire.MESSAGE_MAX_BYTES:
            raise Malformed(f"it has {size_bytes} bytes, and the limit is {wire.MESSAGE_MAX_BYTES}")
        return wire.arrays_of(request.arrays, frames)

    def _greet(self, peer: _Peer | None, identity: bytes, hello: Hello, header: zmq.Frame) -> None:
        if peer is None:
            self._note_connections()  # the descriptor's number may have belonged to a connection that has ended
            wire.check_same_job(hello, workers=self.server.workers, servers=self.server.servers)
            if hello.rank >= self.server.workers or hello.rank in self._by_rank or hello.rank in self.server.gone:
                raise Malformed(f"rank {hello.rank} is not free in this job of {self.server.workers} workers")
            liveness_timeout_s = hello.liveness_timeout_s or self._settings.liveness_timeout_s
            if liveness_timeout_s != self._settings.liveness_timeout_s and not hello.was_redirected:
                self._redirect(identity, liveness_timeout_s)
                return
            shares = hello.wants_shared_memory and self._settings.transport == "auto"
            slots, offer = shared_memory.create() if shares else (None, None)
            peer = _Peer(hello.rank, identity, int(header.get(zmq.SRCFD)), slots, offer, liveness_timeout_s)
            self._by_identity[identity] = self._by_rank[peer.rank] = peer
            if peer.slots is not None and (made := pipes.create()):
                peer.pipes, self._by_pipes[made] = made, peer
        self._say(identity, Welcome(peer.offer, self._shelf_offer, peer.pipes.offers() if peer.pipes else None))
        if peer.descriptor not in self._connections:
            self._lose(peer)

    def _redirect(self, identity: bytes, liveness_timeout_s: float) -> None:
        try:
            self._say(identity, wire.Redirect(self.listener.port_for(liveness_timeout_s)))
        except ClusterError as error:
            raise Malformed(f"liveness_timeout_s={liveness_timeout_s:g} cannot be honoured: {error}") from None

    def _refuse(self, identity: bytes, error: Malformed) -> None:
        self.refusals += 1
        if self.refusals <= _REFUSALS_LOGGED_MAX:
            _LOG.warning("server %s refused a message: %s", self.listener.address, error)
        self._say(identity, Failure("refused", f"The server at {self.listener.address} refused a message: {error}."))

    def _say(self, identity: bytes, message: FromServer, arrays: Sequence[Host] = ()) -> None:
        header, peer = wire.encode(message), self._by_identity.get(identity)
        if arrays or not (peer and peer.uses_pipes and peer.pipes and peer.pipes.send(header)):
            sockets.send_frames(self.listener.socket, [identity, header, *wire.frames_of(arrays)])

    def _deliver(self, outgoing: Sequence[Outgoing]) -> None:
        for rank, message, arrays, slot_is_free in outgoing:
            if (peer := self._by_rank.get(rank)) is None:
                continue
            if isinstance(message, Answer):
                if slot_is_free and peer.slots is not None:
                    peer.slots.write_answer(message, arrays, self._shelf)
                if message.in_slot:
                    arrays = ()
            self._say(peer.identity, message, arrays)
