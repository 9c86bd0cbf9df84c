"""A worker's side of the protocol, as a state machine: it is told of messages and of silence, and has no socket."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvref.cluster import wire
from kvref.cluster.sequence import Outbox
from kvref.cluster.wire import Abort, Answer, Body, Failure, FromWorker, Host, Probe, Request, Status, Stuck

Receiver = Callable[[Answer, Sequence[Host]], None]
"""Takes an answer and its arrays, which are valid only until it returns. A failure ends all calls instead, except
in the answer to a `Close`, which every server must get."""


class Call(NamedTuple):
    server: int
    body: Body
    arrays: Sequence[Host] = ()
    receiver: Receiver | None = None


@dataclasses.dataclass(slots=True)
class _Pending:
    request: Request
    arrays: Sequence[Host]
    receiver: Receiver | None


class Client:
    """Works through one list of calls at a time, in order, with a few in flight to each server.

    `stage` may put a new request's arrays in shared memory, and says whether it did.
    """

    def __init__(
        self,
        rank: int,
        servers: int,
        *,
        send: Callable[[int, FromWorker, Sequence[Host]], None],
        stage: Callable[[int, int, Sequence[Host]], bool],
    ) -> None:
        self.rank = rank
        self.failure: Failure | None = None
        """What ended the latest calls early."""
        self._send, self._stage = send, stage
        self._outboxes: list[Outbox[_Pending]] = [Outbox() for _ in range(servers)]
        self._store = 0
        self._causes: dict[int, Failure] = {}  # by store, until it is closed
        self._calls: Iterator[Call] = iter(())
        self._next: Call | None = None
        self._unanswered = 0
        self._probe = 0
        self._probed_below: dict[int, int] = {}
        self._statuses: dict[int, Status] = {}

    def start(self, store: int, calls: Iterable[Call]) -> None:
        self._store, self._calls, self.failure = store, iter(calls), None
        self._statuses = {}
        self._next = next(self._calls, None)
        self._send_more()

    def is_done(self) -> bool:
        return self._next is None and self._unanswered == 0

    def _send_more(self) -> None:
        while (call := self._next) is not None and (outbox := self._outboxes[call.server]).has_room():
            sequence = outbox.next_sequence
            in_slot = self._stage(call.server, sequence, call.arrays)
            specs = wire.describe(call.arrays)
            body = wire.Close(self._causes.get(self._store)) if isinstance(call.body, wire.Close) else call.body
            request = Request(self.rank, sequence, outbox.oldest(), self._store, body, specs, in_slot)
            pending = _Pending(request, () if in_slot else call.arrays, call.receiver or _ignore)
            outbox.add(pending)
            self._unanswered += 1
            self._send(call.server, request, pending.arrays)
            self._next = next(self._calls, None)

    def answered(self, server: int, answer: Answer, arrays: Sequence[Host]) -> bool:
        """Take an answer. Return whether it was news."""
        pending = self._outboxes[server].settle(answer.sequence)
        if pending is None:
            return False
        self._probed_below, self._statuses = {}, {}
        if pending.receiver is not None:
            self._unanswered -= 1
            if answer.failure is not None and not isinstance(pending.request.body, wire.Close):
                self.abort(answer.failure)
                return True
            pending.receiver(answer, arrays)
        self._send_more()
        if isinstance(pending.request.body, wire.Close) and self.is_done():
            self._causes.pop(pending.request.store, None)
        return True

    def abort(self, failure: Failure, *, whole_job: bool = False) -> None:
        """Give up the current calls, and have every server tell the other workers why."""
        self.failure, self._calls, self._next, self._unanswered = failure, iter(()), None, 0
        self._causes.setdefault(self._store, failure)
        for server, outbox in enumerate(self._outboxes):
            for pending in outbox.pending.values():
                pending.receiver = None
            self._send(server, Abort(self.rank, None if whole_job else self._store, failure), ())

    def probe(self) -> None:
        """Ask why nothing has come. The replies lead to resending what was lost, or to finding a deadlock."""
        self._probe += 1
        self._probed_below = {server: box.next_sequence for server, box in enumerate(self._outboxes) if box.pending}
        for server in self._probed_below:
            self._send(server, Probe(self.rank, self._probe), ())

    def awaits_status(self) -> bool:
        return bool(self._probed_below)

    def told(self, server: int, status: Status) -> None:
        if status.number != self._probe or server not in self._probed_below:
            return
        lost = self._outboxes[server].lost(asked_below=self._probed_below.pop(server), held=status.held)
        for pending in lost:
            self._send(server, pending.request, pending.arrays)
        if not lost:
            self._statuses[server] = status
        if not self.is_done() and all(s in self._statuses for s, box in enumerate(self._outboxes) if box.pending):
            sent = [outbox.next_sequence for outbox in self._outboxes]
            received = {server: status.received for server, status in self._statuses.items()}
            self._send(0, Stuck(self.rank, self._store, self.reason(), sent, received), ())

    def told_of_failure(self, notice: Abort) -> None:
        """End the wait that was reported as stuck, if it still goes on."""
        if notice.store == self._store and self._statuses and not self.is_done():
            self.abort(notice.failure)

    def reason(self) -> str:
        """Say what this worker was last known to wait for."""
        silent = [server for server, outbox in enumerate(self._outboxes) if outbox.pending]
        reasons = [self._statuses[server].reason for server in silent if server in self._statuses]
        return reasons[0] if reasons else f"worker {self.rank} waits for server {', '.join(map(str, silent))}"


def _ignore(answer: Answer, arrays: Sequence[Host]) -> None:
    pass
