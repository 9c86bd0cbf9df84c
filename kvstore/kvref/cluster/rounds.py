"""One part of one key on a server: its value, and each worker's writes that have yet to take effect."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from kvref import arrays, dtypes, reduction, sparse
from kvref.cluster import wire
from kvref.cluster.wire import Declaration, Host, Moments
from kvref.errors import MismatchError
from kvref.keys import Key
from kvref.optimizer import State
from kvref.placement import HOST
from kvref.sparse import RowSparse, Value
from kvref.updates import Rule, Slot

Empty = Callable[[tuple[int, ...], dtypes.DType], Host]


@dataclasses.dataclass(slots=True)
class Contribution:
    """One worker's write. Its memory may still be the message's, until `keep` is called."""

    verb: str
    value: Value | None = None
    state: State | None = None
    terms: int = 1
    average: bool = False
    rule: Rule | None = None
    applied: bool = False

    def keep(self) -> None:
        if self.value is not None:
            self.value = sparse.with_payload(self.value, arrays.copy_to(sparse.payload(self.value), HOST))
        self.state = self.state and self.state._copy_to(HOST)


def add_in_rank_order(totals: Sequence[Value], dtype: dtypes.DType, empty: Empty) -> Value:
    """Give a new sum. Float addition is not associative, and a job must give the same bits every time."""
    by_rows = [total for total in totals if isinstance(total, RowSparse)]
    if len(by_rows) == len(totals):
        return sparse.sum_rows(by_rows, HOST, dtype)
    first, *others = [arrays.raw(sparse.densified(total)) for total in totals]
    result = empty(first.shape, dtype)
    if others:
        np.add(first, others[0], out=result, dtype=dtype)
    else:
        result[...] = first
    for total in others[1:]:
        result += total
    return result


def check_agreement(key: Key, contributions: Sequence[Contribution]) -> None:
    first = contributions[0]
    for rank, other in enumerate(contributions):
        if other.verb != first.verb or other.average != first.average:
            verbs = [one.verb + " with average=True" * one.average for one in (first, other)]
            raise MismatchError(f"For key {key!r}, worker 0 called {verbs[0]} and worker {rank} called {verbs[1]}.")
        if other.rule is not first.rule and other.rule != first.rule:
            raise MismatchError(
                f"For key {key!r}, worker 0 updates by {first.rule} and worker {rank} by {other.rule}. "
                "Give every worker the same batch size and optimizer settings."
            )


class HeldPart:
    """A round takes the oldest write of each worker. On an asynchronous store, a push is a round by itself."""

    def __init__(self, key: Key, declaration: Declaration, empty: Empty, *, workers: int, synchronous: bool) -> None:
        self.key = key
        self.declaration = declaration
        self.dtype = wire.dtype_named(declaration.dtype)
        self.shape = declaration.rows, declaration.width
        self.slot: Slot | None = None
        self.declared: set[int] = set()
        self.queues: list[deque[Contribution]] = [deque() for _ in range(workers)]
        self._synchronous = synchronous
        self._empty = empty
        self._lent: Host | None = None

    def declare(self, rank: int, declaration: Declaration, value: Host | None) -> None:
        """Take one worker's init. Rank 0's value counts, whoever comes first."""
        if declaration != self.declaration:
            said = [
                f"worker {who} as {what.dtype} of shape {what.shape} in {what.parts} part(s)"
                for who, what in sorted({min(self.declared): self.declaration, rank: declaration}.items())
            ]
            raise MismatchError(f"Key {self.key!r} was initialised by {' and by '.join(said)}.")
        self.declared.add(rank)
        if value is not None:
            self.slot = Slot(self._copy_of(value))

    def _copy_of(self, value: Host) -> Host:
        copy = self._empty(self.shape, self.dtype)
        copy[...] = value
        return copy

    def round_is_complete(self) -> bool:
        return all(self.queues)

    def next_round(self) -> list[Contribution] | None:
        """Remove and give the writes that take effect next, if any can."""
        if len(self.declared) < len(self.queues):
            return None  # or a slow worker's broadcast would not see rank 0's value
        if not self._synchronous:
            for queue in self.queues:
                if queue and queue[0].verb == "push":
                    return [queue.popleft()]
        return [queue.popleft() for queue in self.queues] if self.round_is_complete() else None

    def apply(self, contributions: Sequence[Contribution]) -> None:
        assert self.slot is not None
        check_agreement(self.key, contributions)
        first = contributions[0]
        if self.slot.value is self._lent and (first.verb == "assign" or first.rule is not None):
            self.slot.value = self._copy_of(self._lent)  # it changes in place, and an answer may still be on its way
        self._lent = None
        if first.verb == "push":
            self.slot.receive(self.total(contributions), first.rule)
        elif first.verb == "assign":
            assert first.value is not None
            self.slot.assign(sparse.densified(first.value))
        else:
            self.slot.state = first.state and first.state._copy_to(HOST)
        for contribution in contributions:
            contribution.applied = True

    def total(self, pushes: Sequence[Contribution]) -> Value:
        average = pushes[0].average
        values = [push.value for push in pushes if push.value is not None]
        total = add_in_rank_order(values, reduction.accumulator(self.dtype, average=average), self._empty)
        return reduction.finish(total, sum([push.terms for push in pushes]), self.dtype, average=average)

    def awaited(self) -> tuple[str, list[int]]:
        """Say what holds this part up: a verb, and the workers that have yet to call it."""
        if self.slot is None:
            return "init", [0]
        if undeclared := [rank for rank in range(len(self.queues)) if rank not in self.declared]:
            return "init", undeclared
        verb = next((queue[0].verb for queue in self.queues if queue), "push")
        return verb, [rank for rank, queue in enumerate(self.queues) if not queue]

    def value(self) -> Host:
        """Give the flat value, which will never change."""
        assert self.slot is not None
        lent: Host = arrays.raw(self.slot.value)
        self._lent = lent
        return lent.reshape(-1)

    def rows(self, rows: Host) -> Host:
        assert self.slot is not None
        taken: Host = arrays.raw(sparse.take_rows(self.slot.value, rows))
        return taken.reshape(-1)

    def state(self) -> tuple[Moments, list[Host]]:
        assert self.slot is not None
        if (state := self.slot.state) is None:
            return Moments(None, []), []
        return Moments(state.step, list(state.arrays)), [arrays.raw(one).flatten() for one in state.arrays.values()]
