"""Turns whole arrays into calls that carry their parts, and answers back into whole arrays."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvref import arrays, dtypes, sparse
from kvref.arrays import Dense
from kvref.cluster import wire
from kvref.cluster.client import Call
from kvref.cluster.layout import Part
from kvref.cluster.wire import Answer, Host, Item, Read, Transfer, Write
from kvref.keys import Key, Layout
from kvref.optimizer import State
from kvref.sparse import Rows, Value

FUSE_MAX_BYTES = 4 * 2**20
_byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # it moved in numpy 2

PartsReceiver = Callable[[Sequence[Part], Answer, Sequence[Host]], None]


class Piece(NamedTuple):
    """What one part sends."""

    part: Part
    form: Any = None
    arrays: Sequence[Host] = ()


def fused(
    write: Write | None, read: Read | None, pieces: Iterable[Piece], receiver: PartsReceiver | None, limit_bytes: float
) -> Iterator[Call]:
    """Cut the pieces into runs of up to `limit_bytes` of parts, and make one call of each server's share of a run."""

    def call(server: int, share: list[Piece]) -> Call:
        body = Transfer(write, read, [Item(part.key, part.number, form) for part, form, _ in share])
        bound = receiver and functools.partial(receiver, [piece.part for piece in share])
        return Call(server, body, [array for piece in share for array in piece.arrays], bound)

    shares: dict[int, list[Piece]] = {}
    held = held_bytes = 0
    for piece in pieces:
        part = piece.part
        if held_bytes + part.nbytes > limit_bytes or held == wire.ITEMS_MAX:
            yield from itertools.starmap(call, shares.items())
            shares, held, held_bytes = {}, 0, 0
        shares.setdefault(part.server, []).append(piece)
        held += 1
        held_bytes += part.nbytes
    yield from itertools.starmap(call, shares.items())


def flat(value: Value) -> Host:
    """Give a value's elements in host memory, without a copy where they are already contiguous."""
    return arrays.staged(sparse.densified(value)).reshape(-1)


def rows_of(part: Part, rows: Rows) -> tuple[slice, slice]:
    """Give where a part lies in a table that has just these sorted rows."""
    first, last = np.searchsorted(rows, (part.first_row, part.first_row + part.rows))
    return slice(first, last), slice(part.first_column, part.first_column + part.width)


def may_overwrite(outputs: Mapping[Key, Sequence[Dense]], pushes: Mapping[Key, Sequence[Value]]) -> bool:
    """Tell whether filling an output could change elements that have yet to be sent.

    An array that is its own key's output is safe, since each part is sent before it comes back.
    """
    memories: dict[tuple[Key, int], tuple[Any, bool]] = {}
    for groups, is_output in (pushes, False), (outputs, True):
        for key, values in groups.items():
            for value in values:
                memory = arrays.raw(sparse.payload(value))
                if not isinstance(memory, np.ndarray):
                    return True
                memories[key, id(memory)] = memory, is_output
    end_of_any = end_of_outputs = 0
    for start, end, is_output in sorted([(*_byte_bounds(memory), out) for memory, out in memories.values()]):
        if start < (end_of_any if is_output else end_of_outputs):
            return True
        end_of_any = max(end_of_any, end)
        end_of_outputs = max(end_of_outputs, end if is_output else 0)
    return False


class Filler:
    """Writes arriving parts into outputs: straight into contiguous host memory, and by way of a copy elsewhere."""

    def __init__(self, outputs: Mapping[Key, Sequence[Dense]]) -> None:
        self._flat: dict[Key, list[Host]] = {}
        self._indirect: list[tuple[Dense, Host]] = []
        for key, targets in outputs.items():
            memories = [arrays.raw(target) for target in targets]
            direct = [memory for memory in memories if type(memory) is np.ndarray and memory.flags.c_contiguous]
            if len(direct) < len(targets):
                direct = direct or [np.empty(targets[0].shape, targets[0].dtype)]
                others = [target for target in targets if all(arrays.raw(target) is not one for one in direct)]
                self._indirect += [(target, direct[0]) for target in others]
            self._flat[key] = [memory.reshape(-1) for memory in direct]

    def __call__(self, parts: Sequence[Part], answer: Answer, values: Sequence[Host]) -> None:
        for part, value in zip(parts, values, strict=True):
            for memory in self._flat[part.key]:
                memory[part.span] = value

    def finish(self) -> None:
        for target, source in self._indirect:
            arrays.copy_into(target, source)


class StateCollector:
    """Puts the states of parts together. A key's step is the lowest of its parts', which differ only mid-push."""

    def __init__(self, layouts: Mapping[Key, Layout]) -> None:
        self.states: dict[Key, State | None] = dict.fromkeys(layouts)
        self._layouts = layouts

    def __call__(self, parts: Sequence[Part], answer: Answer, values: Sequence[Host]) -> None:
        remaining = iter(values)
        for part, moments in zip(parts, answer.states, strict=True):
            if moments.step is None:
                continue
            shape, dtype = self._layouts[part.key].shape, self._layouts[part.key].dtype
            state = self.states[part.key] or State(
                moments.step, {name: np.zeros(shape, dtypes.widened(dtype)) for name in moments.names}
            )
            for name in moments.names:
                arrays.raw(state.arrays[name]).reshape(-1)[part.span] = next(remaining)
            self.states[part.key] = State(min(state.step, moments.step), state.arrays)
