"""The `mpi` store: every worker holds all values and all optimizer state, and sums are MPI all-reduces.

There is no server to sort calls out, so workers must make the same calls in the same order. Each call starts by
comparing what all are about to do, and one on which they differ is refused on every worker.
"""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from kvref import arrays, dtypes, reduction, sparse
from kvref.arrays import Dense
from kvref.cluster import mpi_world
from kvref.cluster.job import Job
from kvref.cluster.wire import Host
from kvref.errors import MismatchError
from kvref.keys import Key
from kvref.local import LocalStore
from kvref.optimizer import Optimizer, State
from kvref.placement import HOST
from kvref.settings import MEGABYTE, Settings
from kvref.sparse import RowSparse, Value
from kvref.store import KVStore, Outputs, Pushes

_store_numbers = itertools.count()
_SHOWN_CHARACTERS = 300


class MpiStore(LocalStore):
    distributed = True
    set_updater = KVStore.set_updater

    def __init__(self, type_name: str, settings: Settings, job: Job) -> None:
        super().__init__(type_name, settings)
        self._group, self._timeout_s = mpi_world.group(job), settings.progress_timeout_s
        self.rank, self.num_workers = self._group.rank, self._group.size
        self._number = -1
        # Workers must fuse alike, whatever each one's settings say.
        self._fuse_bytes = self._agree("create", own=settings.fuse_size_mb)[0] * MEGABYTE
        self._number = next(_store_numbers)

    def _agree(self, verb: str, arguments: object = "", *, own: Any = None) -> list[Any]:
        """Wait until every worker makes this call with these arguments, and give what each has brought as `own`."""
        text = ascii(arguments) if arguments else ""
        call = f"{verb}({text:.{_SHOWN_CHARACTERS}}{' ...' * (len(text) > _SHOWN_CHARACTERS)})"
        message = msgspec.msgpack.encode((self._number, call, zlib.crc32(text.encode()), own))
        reports = [msgspec.msgpack.decode(one) for one in self._group.gather(message, self._timeout_s)]
        for rank, report in enumerate(reports):
            if report[:3] != reports[0][:3]:
                where = " on another store" * (report[0] != reports[0][0] and min(report[0], reports[0][0]) >= 0)
                raise MismatchError(
                    f"Worker 0 called {reports[0][1]}, and worker {rank} called {report[1]}{where}. Neither took "
                    "effect: on an 'mpi' store, all workers make the same calls in the same order."
                )
        return [report[3] for report in reports]

    def _from_rank_zero(self, value: Value) -> Host:
        copy: Host = arrays.raw(sparse.dense_copy(value, HOST))
        self._group.share(copy.reshape(-1), self._timeout_s)
        return copy

    def _init(self, values: Mapping[Key, Value]) -> None:
        self._agree("init", [(key, values[key].shape, values[key].dtype.name) for key in sorted(values)])
        shared = {key: self._from_rank_zero(values[key]) for key in sorted(values)}
        super()._init({key: shared[key] for key in values})

    def _assign(self, values: Mapping[Key, Dense]) -> None:
        self._agree("assign", sorted(values))
        super()._assign({key: self._from_rank_zero(values[key]) for key in sorted(values)})

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        self._agree("set_optimizer", optimizer)
        super()._set_optimizer(optimizer)

    def _import_states(self, states: Mapping[Key, State | None]) -> None:
        ordered = {key: states[key] for key in sorted(states)}
        self._agree("load", [(key, state and (state.step, list(state.arrays))) for key, state in ordered.items()])
        for key, state in ordered.items():
            shared = state and State(state.step, {name: self._from_rank_zero(t) for name, t in state.arrays.items()})
            super()._import_states({key: shared})

    def _allgather(self, payload: bytes) -> list[bytes]:
        return self._agree("barrier", own=payload)

    def _pushpull(self, pushes: Pushes, outputs: Outputs, average: bool) -> None:
        keys = sorted(pushes)
        totals = [reduction.merge(pushes[key], HOST, self._workspace, average=average) for key in keys]
        own = [
            (len(pushes[key]), total.indices.tobytes() if isinstance(total, RowSparse) else None)
            for key, total in zip(keys, totals, strict=True)
        ]
        rules = {key: rule for key in keys if (rule := self._rule(key)) is not None}
        reports = self._agree(
            "push with average=True" if average else "push", (keys, rules) if rules else keys, own=own
        )
        by_key = list(zip(*reports, strict=True))
        totals = [_aligned(total, [rows for _, rows in shares]) for total, shares in zip(totals, by_key, strict=True)]
        self._add([arrays.raw(sparse.payload(total)).reshape(-1) for total in totals])
        for key, total, shares in zip(keys, totals, by_key, strict=True):
            terms = sum(count for count, _ in shares)
            self._update(key, reduction.finish(total, terms, self._layouts[key].dtype, average=average))
        self._pull(outputs)

    def _add(self, flats: Sequence[Host]) -> None:
        """Sum each array over the workers, in place. Small ones of one dtype share an all-reduce."""
        by_dtype: dict[dtypes.DType, list[Host]] = {}
        for flat in flats:
            by_dtype.setdefault(flat.dtype, []).append(flat)
        for alike in by_dtype.values():
            for run in reduction.fuse([flat.nbytes for flat in alike], self._fuse_bytes):
                members = alike[run.start : run.stop]
                if len(members) == 1:
                    self._group.add(members[0], self._timeout_s)
                    continue
                joined, start = np.concatenate(members), 0
                self._group.add(joined, self._timeout_s)
                for member in members:
                    member[...] = joined[start : start + len(member)]
                    start += len(member)


def _aligned(total: Value, rows_by_worker: Sequence[bytes | None]) -> Value:
    """Lay a worker's total out as all will: dense if any is, else with every row that any holds."""
    held = [np.frombuffer(rows, np.int64) for rows in rows_by_worker if rows is not None]
    if not isinstance(total, RowSparse) or len(held) < len(rows_by_worker):
        return sparse.densified(total)
    rows = np.unique(np.concatenate(held))
    data = np.zeros((len(rows), *total.shape[1:]), total.dtype)
    data[np.searchsorted(rows, total.indices)] = total.data
    return RowSparse(rows, data, total.shape)
