"""The stores `dist_sync`, `dist_device_sync` and `dist_async`, as a worker sees them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from kvref import arrays, compression, reduction, sparse
from kvref.arrays import Dense
from kvref.cluster import layout, transfers, wire
from kvref.cluster.client import Call
from kvref.cluster.layout import Part
from kvref.cluster.link import Link
from kvref.cluster.transfers import Filler, Piece
from kvref.cluster.wire import Answer, Body, Host, Read, Write
from kvref.errors import ArgumentError, ClusterError
from kvref.keys import Key, Layout
from kvref.optimizer.base import Optimizer, State, to_spec
from kvref.placement import HOST
from kvref.settings import MEGABYTE, Settings
from kvref.sparse import Rows, RowSparse, Value
from kvref.store import KVStore, Outputs, Pushes
from kvref.updates import Rule

GATHER_MAX_BYTES = 16 * MEGABYTE
Plain = TypeVar("Plain")


class ClusterStore(KVStore):
    """Sums over this worker's devices, and leaves the sum over workers and the update to the servers.

    Keys go out in sorted order, so workers that list them differently still complete the same rounds first.
    """

    distributed = True
    _compresses = True

    def __init__(self, type_name: str, settings: Settings, link: Link, number: int) -> None:
        super().__init__(type_name, settings, rank=link.rank, num_workers=link.workers)
        self._synchronous = type_name != "dist_async"
        self._sums_on_device = type_name == "dist_device_sync"
        self._link, self._number = link, number
        self._parts: dict[Key, list[Part]] = {}
        self._fuse_bytes = min(settings.fuse_size_mb * MEGABYTE, transfers.FUSE_MAX_BYTES)
        self._has_failed = False
        self._new_rules: list[Call] = []
        try:
            self._tell_all_servers(wire.Open(type_name, self._synchronous))
        except ClusterError:
            self.close()
            raise

    def _exchange(self, calls: Iterable[Call]) -> None:
        if self._new_rules:
            calls, self._new_rules = itertools.chain(self._new_rules, calls), []
        try:
            self._link.exchange(self._number, calls, progress_timeout_s=self.settings.progress_timeout_s)
        except BaseException:
            self._has_failed = True
            raise

    def _tell_all_servers(self, body: Body) -> None:
        self._exchange([Call(server, body) for server in range(len(self._link.addresses))])

    def _transfer(
        self,
        write: Write | None,
        read: Read | None,
        pieces: Iterable[Piece],
        receiver: transfers.PartsReceiver | None = None,
    ) -> None:
        self._exchange(transfers.fused(write, read, pieces, receiver, self._fuse_bytes))

    def _all_parts(self, keys: Iterable[Key]) -> Iterator[Piece]:
        return (Piece(part) for key in sorted(keys) for part in self._parts[key])

    def _from_rank_zero(self, key: Key, values: Iterable[Value], form: wire.Moments | None = None) -> Iterator[Piece]:
        whole = [transfers.flat(value) for value in values] if self.rank == 0 else []
        return (Piece(part, form, [array[part.span] for array in whole]) for part in self._parts[key])

    def _init(self, values: Mapping[Key, Value]) -> None:
        self._transfer("init", None, self._declarations(values))

    def _broadcast(self, values: Mapping[Key, Value], outputs: Outputs) -> None:
        if self.rank == 0 and transfers.may_overwrite(outputs, {key: [value] for key, value in values.items()}):
            values = {key: sparse.dense_copy(value, HOST) for key, value in values.items()}
        filler = Filler({key: outputs.get(key, ()) for key in values})
        self._transfer("init", "value", self._declarations(values), filler)
        filler.finish()

    def _declarations(self, values: Mapping[Key, Value]) -> Iterator[Piece]:
        servers, bound = len(self._link.addresses), self.settings.big_array_bound
        for key in sorted(values):
            shape, dtype = values[key].shape, values[key].dtype
            parts = self._parts[key] = layout.cut(key, Layout(shape, dtype), servers=servers, big_array_bound=bound)
            for part, _, content in self._from_rank_zero(key, [values[key]]):
                yield Piece(
                    part, wire.Declaration(shape, wire.name_of(dtype), len(parts), part.rows, part.width), content
                )

    def _merge(self, key: Key, values: Sequence[Value], average: bool) -> Value:
        """Give this worker's total. One dense value is its own total, and is only read."""
        if len(values) == 1 and not average and not isinstance(values[0], RowSparse):
            return values[0]
        device = sparse.device_of(values[0]) if self._sums_on_device else HOST
        return reduction.merge(values, device, self._workspace, average=average)

    def _totals(self, pushes: Pushes, average: bool) -> Iterator[Piece]:
        for key in sorted(pushes):
            total, terms = self._merge(key, pushes[key], average), len(pushes[key])
            if isinstance(total, RowSparse):
                form = wire.Sum(terms, average, by_rows=True)
                data = arrays.staged(total.data).reshape(len(total.indices), math.prod(total.shape[1:]))
                for part in self._parts[key]:  # a part without rows still takes its step
                    rows, columns = transfers.rows_of(part, total.indices)
                    yield Piece(part, form, (total.indices[rows] - part.first_row, data[rows, columns].reshape(-1)))
            elif self._compressor is not None:
                form = wire.Sum(terms, threshold=self._compressor.threshold)
                sent = transfers.flat(self._compressor.compress(key, total))
                for part in self._parts[key]:
                    yield Piece(part, form, (compression.pack(sent[part.span]),))
            else:
                form, whole = wire.Sum(terms, average), transfers.flat(total)
                for part in self._parts[key]:
                    yield Piece(part, form, (whole[part.span],))

    def _push(self, pushes: Pushes, average: bool) -> None:
        self._transfer("push", None, self._totals(pushes, average))

    def _pull(self, outputs: Outputs) -> None:
        filler = Filler(outputs)
        self._transfer(None, "value", self._all_parts(outputs), filler)
        filler.finish()

    def _pushpull(self, pushes: Pushes, outputs: Outputs, average: bool) -> None:
        is_one_part = len(pushes) == 1 and len(self._parts[next(iter(pushes))]) == 1
        if pushes.keys() != outputs.keys() or (not is_one_part and transfers.may_overwrite(outputs, pushes)):
            super()._pushpull(pushes, outputs, average)
            return
        filler = Filler(outputs)
        self._transfer("push", "value", self._totals(pushes, average), filler)
        filler.finish()

    def _pull_rows(self, key: Key, rows: Rows) -> Dense:
        shape = self._layouts[key].shape
        table = np.empty((len(rows), math.prod(shape[1:])), self._layouts[key].dtype)

        def fill(parts: Sequence[Part], answer: Answer, values: Sequence[Host]) -> None:
            for part, value in zip(parts, values, strict=True):
                block = table[transfers.rows_of(part, rows)]
                block[...] = value.reshape(block.shape)

        wanted = ((part, rows[transfers.rows_of(part, rows)[0]] - part.first_row) for part in self._parts[key])
        self._transfer(None, "rows", (Piece(part, None, (ids,)) for part, ids in wanted if len(ids)), fill)
        return table.reshape(len(rows), *shape[1:])

    def _assign(self, values: Mapping[Key, Dense]) -> None:
        self._transfer(
            "assign", None, (one for key in sorted(values) for one in self._from_rank_zero(key, [values[key]]))
        )

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        self._tell_all_servers(wire.SetOptimizer(_checked_plain(to_spec(optimizer))))

    def _retune(self, rules: Mapping[Key, Rule]) -> None:
        """New rules leave with the next call, which saves each step of a schedule a round trip."""
        for server in range(len(self._link.addresses)):
            held = [(key, rule) for key, rule in rules.items() if any(p.server == server for p in self._parts[key])]
            for start in range(0, len(held), wire.ITEMS_MAX):
                self._new_rules.append(Call(server, _retuning(held[start : start + wire.ITEMS_MAX])))

    def _export_states(self, wanted: Sequence[Key]) -> dict[Key, State | None]:
        collector = transfers.StateCollector({key: self._layouts[key] for key in wanted})
        self._transfer(None, "state", self._all_parts(collector.states), collector)
        return collector.states

    def _import_states(self, states: Mapping[Key, State | None]) -> None:
        def pieces() -> Iterator[Piece]:
            for key in sorted(states):
                state = states[key]
                tables = state.arrays if state else {}
                form = wire.Moments(state.step if state else None, list(tables))
                yield from self._from_rank_zero(key, tables.values(), form)

        self._transfer("load", None, pieces())

    def _allgather(self, payload: bytes) -> list[bytes]:
        if len(payload) > GATHER_MAX_BYTES:
            raise ArgumentError(f"{len(payload)} bytes cannot be gathered; the limit is {GATHER_MAX_BYTES}.")
        gathered: list[bytes] = []
        brought = [np.frombuffer(payload, np.uint8)]
        self._exchange([Call(0, wire.Gather(), brought, lambda _, values: gathered.extend(map(bytes, values)))])
        return gathered

    def _close(self) -> None:
        """Raise a failure of the store that this worker has not heard of."""
        self._parts.clear()
        self._link.close_store(self._number, quietly=self._has_failed)


def _retuning(rules: Sequence[tuple[Key, Rule]]) -> wire.Retune:
    distinct: list[Rule] = []
    keys = []
    for key, rule in rules:
        if not distinct or rule != distinct[-1]:
            distinct.append(rule)
        keys.append((key, len(distinct) - 1))
    return _checked_plain(wire.Retune([rule.to_spec() for rule in distinct], keys))


def _checked_plain(data: Plain) -> Plain:
    try:
        size_bytes = len(wire.encode(data))
    except (TypeError, OverflowError, UnicodeError) as error:
        raise ArgumentError(f"An optimizer's arguments must be plain data to reach the servers: {error}") from None
    if size_bytes > wire.HEADER_MAX_BYTES // 2:
        raise ArgumentError(
            f"An optimizer's arguments take {size_bytes} bytes; the limit is {wire.HEADER_MAX_BYTES // 2}."
        )
    return data
