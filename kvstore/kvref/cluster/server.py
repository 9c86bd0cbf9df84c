"""The parameter server, as a state machine: messages go in, messages come out, and it has no socket and no clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvref.cluster import wire
from kvref.cluster.hosted import HostedStore, Ticket
from kvref.cluster.rounds import Empty
from kvref.cluster.sequence import WINDOW, Inbox
from kvref.cluster.wire import Abort, Answer, Close, Failure, Host, Malformed, Open, Probe, Request, Status, Stuck
from kvref.errors import MismatchError

STORES_MAX = 4096


class Outgoing(NamedTuple):
    rank: int
    message: Answer | Status | Abort
    arrays: Sequence[Host] = ()
    slot_is_free: bool = False
    """The request came through shared memory, and this is its first answer."""


def is_deadlock(reports: Mapping[int, Stuck]) -> bool:
    """Tell whether all workers wait for good: each is held by servers that have had all that anyone has sent them."""
    return all(
        received == [reports[rank].sent[server] for rank in range(len(reports))]
        for report in reports.values()
        for server, received in report.received.items()
    )


class Server:
    """Holds this server's parts of every open store of a job, in memory that `empty` gives."""

    def __init__(self, *, workers: int, servers: int, empty: Empty = np.empty) -> None:
        self.workers = workers
        self.servers = servers
        self.stores: dict[int, HostedStore] = {}
        self.gone: dict[int, Failure] = {}
        """The workers that will not come back, and what to tell whoever needs them."""
        self._empty = empty
        self._failure: Failure | None = None
        self._inboxes: list[Inbox[Ticket, Outgoing]] = [Inbox() for _ in range(workers)]
        self._stuck: dict[int, Stuck] = {}
        self._outgoing: list[Outgoing] = []

    def receive(self, message: Request | Probe | Stuck | Abort, arrays: Sequence[Host] = ()) -> list[Outgoing]:
        """Act on a worker's message. One that breaks the protocol raises `Malformed`, or fails its own store only."""
        if message.rank >= self.workers:
            raise Malformed(f"there is no worker {message.rank}")
        if isinstance(message, Request):
            self._take(message, arrays)
        elif isinstance(message, Probe):
            self._outgoing.append(Outgoing(message.rank, self._status(message)))
        elif isinstance(message, Stuck):
            self._note_stuck(message)
            # Its requests may all be held by other servers, which have yet to hear of the failure.
            if (own := self.stores.get(message.store)) and own.failure:
                self._outgoing.append(Outgoing(message.rank, Abort(message.rank, message.store, own.failure)))
        elif message.store is None:
            self._failure = self._failure or message.failure
            for store in self.stores.values():
                store.fail(message.failure)
        elif message.store in self.stores:
            self.stores[message.store].fail(message.failure)
        return self._flush()

    def leave(self, rank: int, *, for_good: bool) -> list[Outgoing]:
        """Close a worker's stores. If it comes back, it numbers its requests from 0 again."""
        for number, store in list(self.stores.items()):
            if any(ticket.request.rank == rank for ticket in store.held):
                store.fail(Failure("lost", f"Worker {rank} left the job in the middle of a call."))
            if rank in store.opened:
                self._close(number, rank)
        self._inboxes[rank] = Inbox()
        self._stuck.pop(rank, None)
        self._outgoing = [outgoing for outgoing in self._outgoing if outgoing.rank != rank]
        return self.lose(rank, f"Worker {rank} has exited.") if for_good else self._flush()

    def lose(self, rank: int, text: str) -> list[Outgoing]:
        """Fail every store that a worker has not closed, and every later one."""
        failure = self.gone.setdefault(rank, Failure("lost", text))
        for number, store in list(self.stores.items()):
            if rank not in store.closed:
                store.fail(failure)
            self._close(number, rank)
        return self._flush()

    def _flush(self) -> list[Outgoing]:
        outgoing, self._outgoing = self._outgoing, []
        return outgoing

    def _take(self, request: Request, arrays: Sequence[Host]) -> None:
        inbox = self._inboxes[request.rank]
        if inbox.is_repeat(request.sequence):
            if (answer := inbox.answers.get(request.sequence)) is not None:
                self._outgoing.append(answer._replace(slot_is_free=False))
            return
        if not inbox.is_in_window(request.sequence, seen_below=request.seen_below):
            raise Malformed(f"its request {request.sequence} is not among the {WINDOW} that may be in flight")
        for ticket in inbox.admit(request.sequence, Ticket(request, arrays), seen_below=request.seen_below):
            self._act(ticket)

    def _act(self, ticket: Ticket) -> None:
        request = ticket.request
        store = self.stores.get(request.store)
        if store is None and isinstance(request.body, Open | Close) and len(self.stores) < STORES_MAX:
            store = self.stores[request.store] = HostedStore(self.workers, self._finish, self._empty)
            store.closed.update(self.gone)
            store.failure = self._failure or next(iter(self.gone.values()), None)
        if store is None or request.rank in store.closed:
            text = f"Store {request.store} is not open. A job can have {STORES_MAX} open at a time."
            self._finish(ticket, Failure("refused", text))
            return
        store.opened.add(request.rank)
        if isinstance(request.body, Close):
            if request.body.cause is not None:
                store.fail(request.body.cause)
            self._finish(ticket, store.failure)
            self._close(request.store, request.rank)
        elif store.failure is not None:
            self._finish(ticket, store.failure)
        else:
            try:
                store.act(ticket)
            except MismatchError as error:
                store.fail(Failure("mismatch", str(error)))
            except Exception as error:  # a user's own optimizer runs here too, and may raise anything
                text = f"A server refused a request of worker {request.rank}: {error} ({type(error).__name__})."
                store.fail(Failure("refused", text))

    def _close(self, number: int, rank: int) -> None:
        store = self.stores[number]
        try:
            store.close(rank)
        except MismatchError as error:
            store.fail(Failure("mismatch", str(error)))
        if len(store.closed) == self.workers:
            del self.stores[number]

    def _finish(self, ticket: Ticket, failure: Failure | None) -> None:
        request = ticket.request
        arrays = [] if failure else [array for result in ticket.results for array in result]
        answer = Answer(request.sequence, wire.describe(arrays), ticket.states, failure)
        outgoing = Outgoing(request.rank, answer, arrays, request.in_slot)
        self._inboxes[request.rank].answers[request.sequence] = outgoing
        self._outgoing.append(outgoing)

    def _status(self, probe: Probe) -> Status:
        reasons = (
            store.reason(ticket)
            for store in self.stores.values()
            for ticket in store.held
            if ticket.request.rank == probe.rank
        )
        received = [inbox.next_sequence for inbox in self._inboxes]
        return Status(probe.number, self._inboxes[probe.rank].held(), next(reasons, ""), received)

    def _note_stuck(self, report: Stuck) -> None:
        if len(report.sent) != self.servers or any(server >= self.servers for server in report.received):
            raise Malformed("its report counts servers that the job does not have")
        self._stuck[report.rank] = report
        if len(self._stuck) < self.workers:
            return
        # A failure or a close releases workers without any request being sent, so such reports prove nothing.
        stores = [self.stores.get(one.store) for one in self._stuck.values()]
        sound = [store for store in stores if store and not store.failure and not store.closed]
        if len(sound) == self.workers and is_deadlock(self._stuck):
            reasons = "; ".join(self._stuck[rank].reason for rank in range(self.workers))
            for store in sound:
                store.fail(Failure("mismatch", f"The workers wait for each other: {reasons}."))
