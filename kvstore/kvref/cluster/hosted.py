"""One store as a server sees it. Each request becomes a ticket, which is finished at once or held for other workers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvref.cluster import items
from kvref.cluster.rounds import Contribution, Empty, HeldPart
from kvref.cluster.wire import (
    Failure,
    Gather,
    Host,
    Item,
    Malformed,
    Moments,
    Open,
    Request,
    Retune,
    SetOptimizer,
    Transfer,
    workers_in_words,
)
from kvref.errors import MismatchError
from kvref.keys import Key
from kvref.optimizer.base import from_spec
from kvref.updates import Rule

ROUNDS_AHEAD_MAX = 8
"""A worker's push waits once this many of its earlier ones, of the same key, are waiting for other workers."""


@dataclasses.dataclass(slots=True, eq=False)
class Ticket:
    """A request that has been acted on, and what its answer will hold."""

    request: Request
    arrays: Sequence[Host]
    unserved: int = 0
    results: list[Sequence[Host]] = dataclasses.field(default_factory=list)
    states: list[Moments] = dataclasses.field(default_factory=list)
    written: list[Contribution] = dataclasses.field(default_factory=list)


class _Waiter(NamedTuple):
    ticket: Ticket
    position: int
    read: str | None
    rows: Host | None


def _call(body: object) -> str:
    if isinstance(body, Open):
        return f"create({body.type_name!r})"
    return f"set_optimizer({body.spec!s:.600})" if isinstance(body, SetOptimizer) else "barrier"


class HostedStore:
    """Calls `finish` exactly once for each ticket. Its methods raise for a request that the store cannot survive."""

    def __init__(self, workers: int, finish: Callable[[Ticket, Failure | None], None], empty: Empty) -> None:
        self.failure: Failure | None = None
        self.opened: set[int] = set()
        self.closed: set[int] = set()
        self.held: dict[Ticket, None] = {}
        self._workers = workers
        self._finish = finish
        self._empty = empty
        self._synchronous = True
        self._parts: dict[tuple[Key, int], HeldPart] = {}
        self._waiters: dict[HeldPart, list[_Waiter]] = {}
        self._meeting: dict[int, Ticket] = {}
        self._rule: Rule | None = None
        self._key_rules: dict[tuple[int, Key], Rule] = {}

    def act(self, ticket: Ticket) -> None:
        self.held[ticket] = None
        body = ticket.request.body
        if isinstance(body, Transfer):
            self._transfer(ticket, body)
        elif isinstance(body, Retune):
            self.retune(ticket.request.rank, body)
            self._release(ticket)
        else:
            self._meet(ticket)
        if self.closed and ticket in self.held:
            self._check_can_finish(ticket)

    def close(self, rank: int) -> None:
        self.closed.add(rank)
        for ticket in self.held:
            self._check_can_finish(ticket)

    def fail(self, failure: Failure) -> None:
        """Give up: every held request, and every later one, is answered with the first failure."""
        self.failure = self.failure or failure
        held, self.held = self.held, {}
        self._parts, self._waiters, self._meeting = {}, {}, {}
        for ticket in held:
            self._finish(ticket, self.failure)

    def reason(self, ticket: Ticket) -> str:
        """Say what a held ticket waits for."""
        what, ranks = next(self._awaited(ticket))
        return f"worker {ticket.request.rank} waits for {workers_in_words(ranks)} to {what}"

    def _awaited(self, ticket: Ticket) -> Iterator[tuple[str, list[int]]]:
        if self._meeting.get(ticket.request.rank) is ticket:
            yield f"call {_call(ticket.request.body)}", [r for r in range(self._workers) if r not in self._meeting]
        for part, waiters in self._waiters.items():
            if any(waiter.ticket is ticket for waiter in waiters):
                verb, ranks = part.awaited()
                yield f"{verb} key {part.key!r:.600}", ranks

    def _check_can_finish(self, ticket: Ticket) -> None:
        for what, ranks in self._awaited(ticket):
            if gone := sorted(self.closed.intersection(ranks)):
                who, rank = workers_in_words(gone), ticket.request.rank
                raise MismatchError(f"The store was closed by {who}, for whom worker {rank} waits to {what}.")

    def _release(self, ticket: Ticket) -> None:
        if ticket.request.in_slot:  # the worker may reuse that memory as soon as it has the answer
            for contribution in ticket.written:
                if not contribution.applied:
                    contribution.keep()
        del self.held[ticket]
        self._finish(ticket, None)

    # Calls that every worker makes together.

    def _meet(self, ticket: Ticket) -> None:
        rank, body = ticket.request.rank, ticket.request.body
        if rank in self._meeting or len(ticket.arrays) != isinstance(body, Gather):
            raise Malformed(f"its {_call(body)} comes twice, or with the wrong arrays")
        other_rank, other = next(iter(self._meeting.items()), (rank, ticket))
        if other.request.body != body:
            calls = sorted({rank: _call(body), other_rank: _call(other.request.body)}.items())
            raise MismatchError("Worker {} called {}, and worker {} called {}.".format(*calls[0], *calls[1]))
        self._meeting[rank] = ticket
        if len(self._meeting) < self._workers:
            return
        if isinstance(body, Open):
            self._synchronous = body.synchronous
        elif isinstance(body, SetOptimizer):
            self.set_optimizer(Rule(from_spec(body.spec)))
        tickets = [self._meeting.pop(rank) for rank in range(self._workers)]
        gathered = [np.array(array) for one in tickets for array in one.arrays]
        for one in tickets:
            one.results = [gathered]
            self._release(one)

    def set_optimizer(self, rule: Rule) -> None:
        self._rule = rule
        self._key_rules.clear()
        for part in self._parts.values():
            if part.slot is not None:
                part.slot.state = None

    def retune(self, rank: int, body: Retune) -> None:
        rules = [Rule.from_spec(spec) for spec in body.rules]
        if any(position >= len(rules) for _, position in body.keys):
            raise Malformed("a key names a rule that is not there")
        self._key_rules.update({(rank, key): rules[position] for key, position in body.keys})

    def rule_for(self, rank: int, key: Key) -> Rule | None:
        """Give the rule that goes with a push arriving now, however late its round is completed."""
        return self._key_rules.get((rank, key), self._rule)

    # Writes and reads.

    def _transfer(self, ticket: Ticket, body: Transfer) -> None:
        rank, arrays = ticket.request.rank, iter(ticket.arrays)
        ticket.unserved = len(body.items) + 1
        ticket.results = [()] * len(body.items)
        ticket.states = [Moments(None, [])] * len(body.items) if body.read == "state" else []
        for position, item in enumerate(body.items):
            part = self._declared(rank, item, arrays) if body.write == "init" else self.part_named(rank, item)
            if body.write is not None and body.write != "init":
                rule = self.rule_for(rank, item.key) if body.write == "push" else None
                if body.write == "push" and rule is None and not self._synchronous:
                    raise Malformed(f"an asynchronous push of key {item.key!r} needs an optimizer")
                if len(part.queues[rank]) > ROUNDS_AHEAD_MAX:
                    raise Malformed(f"it is over {ROUNDS_AHEAD_MAX} rounds ahead on key {item.key!r}")
                contribution = items.contribution_of(body.write, item, part, arrays, rank=rank, rule=rule)
                ticket.written.append(contribution)
                part.queues[rank].append(contribution)
            rows = items.take_rows(arrays, part) if body.read == "rows" else None
            self._waiters.setdefault(part, []).append(_Waiter(ticket, position, body.read, rows))
            self._advance(part)
        if next(arrays, None) is not None:
            raise Malformed("it has more arrays than its items need")
        self._count_served(ticket)

    def _declared(self, rank: int, item: Item, arrays: Iterator[Host]) -> HeldPart:
        declaration = items.declaration_of(item)
        part = self._parts.get((item.key, item.part))
        if part is None:
            part = HeldPart(item.key, declaration, self._empty, workers=self._workers, synchronous=self._synchronous)
            self._parts[item.key, item.part] = part
        elif rank in part.declared:
            raise Malformed(f"it initialises key {item.key!r} a second time")
        brings_value = rank == 0 and declaration == part.declaration
        part.declare(rank, declaration, items.take(arrays, part.shape, part.dtype) if brings_value else None)
        return part

    def part_named(self, rank: int, item: Item) -> HeldPart:
        part = self._parts.get((item.key, item.part))
        if part is None or rank not in part.declared:
            raise Malformed(f"it has not initialised key {item.key!r}")
        return part

    def _advance(self, part: HeldPart) -> None:
        """Apply every round that can be, and let each waiter see the value that its own write led to."""
        self._serve(part)
        while (contributions := part.next_round()) is not None:
            part.apply(contributions)
            self._serve(part)

    def can_serve(self, part: HeldPart, rank: int, read: str | None) -> bool:
        return part.slot is not None and len(part.queues[rank]) <= (0 if read else ROUNDS_AHEAD_MAX)

    def _serve(self, part: HeldPart) -> None:
        for waiter in self._waiters.pop(part, ()):
            ticket, position, read, rows = waiter
            if not self.can_serve(part, ticket.request.rank, read):
                self._waiters.setdefault(part, []).append(waiter)
                continue
            if read == "value":
                ticket.results[position] = (part.value(),)
            elif rows is not None:
                ticket.results[position] = (part.rows(rows),)
            elif read == "state":
                ticket.states[position], ticket.results[position] = part.state()
            self._count_served(ticket)

    def _count_served(self, ticket: Ticket) -> None:
        ticket.unserved -= 1
        if ticket.unserved == 0:
            self._release(ticket)
