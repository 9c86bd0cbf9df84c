"""The verbs of every store, and all checking of their arguments. Subclasses supply the operations underneath."""

import abc
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np

from kvref import arguments, dtypes, keys, sparse
from kvref.arrays import Dense
from kvref.checkpoint import snapshots
from kvref.compression import Compressor
from kvref.errors import ArgumentError, MismatchError, StateError
from kvref.keys import Key
from kvref.optimizer import Optimizer, State
from kvref.settings import Settings
from kvref.sparse import Rows, RowSparse, Value
from kvref.updates import Rule
from kvref.workspace import Workspace

Updater = Callable[[Key, Any, Any], object]
Pushes = Mapping[Key, Sequence[Value]]
Outputs = Mapping[Key, Sequence[Dense]]


class KVStore(abc.ABC):
    """A key-value store of arrays, made by `kvref.create`. Use it from one thread at a time.

    `key` is an int, a str or a list of either kind. Each key goes with one array or a list of them, one per device.
    When a verb returns, the store has finished with the caller's arrays. `priority` is a hint, and work is done in
    the order of the calls. On a distributed store every worker calls each verb other than a pull.
    """

    distributed: ClassVar[bool] = False
    _synchronous = True
    """Whether the pushes of all workers make one round, or each is applied on arrival."""
    _compresses = False

    def __init__(self, type_name: str, settings: Settings, *, rank: int = 0, num_workers: int = 1) -> None:
        self.type = type_name
        self.settings = settings
        self.rank = rank
        self.num_workers = num_workers
        self._workspace = Workspace(settings.workspace_limit_mb)
        self._layouts = keys.Directory()
        self._optimizer: Optimizer | None = None
        self._updater: Updater | None = None
        self._compressor: Compressor | None = None
        self._closed = False

    def init(self, key: Any, value: Any) -> None:
        """Store a copy of one value for each new key; across workers, rank 0's. The key is then ready for use."""
        self._require_open()
        pairs = keys.pair(key, value)
        layouts = self._layouts.admit(pairs)
        self._init(dict(pairs))
        self._layouts.update(layouts)

    def push(self, key: Any, value: Any, priority: int = 0, *, average: bool = False) -> None:
        """Sum each key's values over devices and workers. The sum is applied once by the optimizer, or else stored.

        With `average`, their mean takes the place of the sum, and does not overflow on the way.
        """
        _check_priority(priority)
        self._push(self._checked_pushes(keys.pair(key, value), average), average)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copy each key's value into its outputs, once this worker's earlier pushes of it have taken effect."""
        self._require_open()
        _check_priority(priority)
        arguments.flag("ignore_sparse", ignore_sparse)
        dense, by_rows = _split(self._layouts.group(keys.pair(key, _required("out", out)), writable=True))
        self._pull(dense)
        if not ignore_sparse:
            self._fill_with_all_rows(by_rows)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0, *, average: bool = False) -> None:
        """Push, then pull into `out`, or without one into `value`. Row-sparse outputs receive every row."""
        _check_priority(priority)
        in_place = out is None or out is value
        pushes = self._checked_pushes(keys.pair(key, value), average, writable=in_place)
        dense, by_rows = _split(pushes if in_place else self._layouts.group(keys.pair(key, out), writable=True))
        self._pushpull(pushes, dense, average)
        self._fill_with_all_rows(by_rows)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """Init, then pull. It counts as the key's one init."""
        self._require_open()
        _check_priority(priority)
        pairs = keys.pair(key, value)
        layouts = self._layouts.admit(pairs)
        dense, by_rows = _split(layouts.group(keys.pair(key, _required("out", out)), writable=True))
        self._broadcast(dict(pairs), dense)
        self._layouts.update(layouts)
        self._fill_with_all_rows(by_rows)

    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> None:
        """Make each `RowSparse` output hold the rows asked for, sorted and distinct.

        `row_ids` is one array of ids for all outputs, or a list with an array for each.
        """
        self._require_open()
        _check_priority(priority)
        pairs = keys.pair(key, _required("out", out))
        self._layouts.group(pairs)
        requests = []
        for (one_key, target), ids in zip(pairs, _ids_for_each(_required("row_ids", row_ids), len(pairs)), strict=True):
            if not isinstance(target, RowSparse):
                raise ArgumentError(f"row_sparse_pull fills RowSparse outputs, and key {one_key!r} has a dense one.")
            requests.append((one_key, target, np.unique(sparse.row_numbers(ids, target.shape[0]))))
        for one_key, target, rows in requests:
            sparse.fill(target, rows, self._pull_rows(one_key, rows))

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Update every key with this optimizer from now on, starting from fresh state."""
        self._require_open()
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(f"set_optimizer takes the result of kvref.optimizer.create, not {optimizer!r:.60}.")
        self._set_optimizer(optimizer)
        self._optimizer = optimizer

    def set_updater(self, updater: Updater) -> None:
        """Have `updater(key, summed, stored)` change `stored` in place, once per key and push."""
        raise ArgumentError(f"A {self.type!r} store cannot send a function to other processes; use set_optimizer.")

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """Quantize what later pushes send, as in `{"type": "2bit", "threshold": 0.5}`."""
        self._require_open()
        compressor = Compressor(compression_params)
        self._require_can_compress()
        if self._compressor is not None:
            compressor.residuals = self._compressor.residuals
        self._compressor = compressor

    def optimizer_state(self, key: Key) -> State | None:
        """Give a host copy of a key's optimizer state, or None before its first update."""
        self._require_open()
        key = keys.checked(key)
        self._layouts[key]
        return self._export_states([key])[key]

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Write every key's optimizer state, and the optimizer if asked. The file appears whole or not at all."""
        self._require_optimizer_not_updater()
        arguments.flag("dump_optimizer", dump_optimizer)
        if self._optimizer is None:
            raise StateError("This store has no optimizer whose state could be saved.")
        states = self._export_states(list(self._layouts))
        entries = [snapshots.Entry(key=key, layout=self._layouts[key], state=state) for key, state in states.items()]
        snapshots.save(fname, snapshots.Snapshot(entries, self._optimizer if dump_optimizer else None))

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Restore what `save_optimizer_states` wrote, on a store of any type that has the same keys."""
        self._require_optimizer_not_updater()
        snapshot = snapshots.load(fname, self._layouts, self._optimizer, self)
        if snapshot.optimizer is not None:
            self.set_optimizer(snapshot.optimizer)
        self._import_states({entry.key: entry.state for entry in snapshot.entries})

    def is_capable(self, capability: str) -> bool:
        """Say True of "optimizer", the one capability that MXNet names. Every store here has it."""
        arguments.choice("capability", capability, ("optimizer",))
        return True

    def barrier(self) -> None:
        """Block until every worker has called it, and their earlier pushes have been received."""
        self._require_open()
        self._gather("barrier", None)

    def close(self) -> None:
        """Release all that the store holds. Closing twice is harmless; any other verb then raises."""
        if not self._closed:
            self._closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<KVStore {self.type!r}, rank {self.rank} of {self.num_workers}, {len(self._layouts)} keys>"

    def _require_open(self) -> None:
        if self._closed:
            raise StateError(f"This {self.type!r} store has been closed.")

    def _require_can_compress(self) -> None:
        if not self._compresses:
            raise ArgumentError(f"A {self.type!r} store does not compress; use 'device' or a dist type.")

    def _require_optimizer_not_updater(self) -> None:
        self._require_open()
        if self._updater is not None:
            raise StateError("An updater keeps its own state, which the store can neither save nor load.")

    def _checked_pushes(self, pairs: list[tuple[Key, Value]], average: bool, *, writable: bool = False) -> Pushes:
        self._require_open()
        arguments.flag("average", average)
        pushes = self._layouts.group(pairs, writable=writable)
        compressed = self._compressor is not None
        if not self._synchronous and self._optimizer is None:
            raise StateError(f"A {self.type!r} store applies each push by itself, so it needs set_optimizer first.")
        if average and compressed:
            raise ArgumentError("average=True cannot be combined with compression; set rescale_grad instead.")
        if average or compressed or self._optimizer is not None:
            for key, value in pairs:
                if not dtypes.is_float(value.dtype):
                    raise ArgumentError(f"Key {key!r} is {value.dtype}; means, optimizers and compression need floats.")
                if compressed and isinstance(value, RowSparse):
                    raise ArgumentError(f"Key {key!r} was given a row-sparse value, which cannot be compressed.")
        return pushes

    def _fill_with_all_rows(self, outputs: list[tuple[Key, RowSparse]]) -> None:
        for key, target in outputs:
            rows = np.arange(target.shape[0], dtype=np.int64)
            sparse.fill(target, rows, self._pull_rows(key, rows))

    def _gather(self, verb: str, message: Any) -> list[Any]:
        """Give every worker's JSON message, in rank order. Unless all are in the call named `verb`, all refuse."""
        reports = [json.loads(payload) for payload in self._allgather(json.dumps([verb, message]).encode())]
        for rank, (theirs, _) in enumerate(reports):
            if theirs != reports[0][0]:
                raise MismatchError(
                    f"Worker 0 called {reports[0][0]}, and worker {rank} called {theirs}. "
                    "Every worker must make these calls, in the same order."
                )
        return [brought for _, brought in reports]

    # The operations below are internal to kvref. Their arguments have been checked, and stay the caller's.

    @abc.abstractmethod
    def _init(self, values: Mapping[Key, Value]) -> None:
        """Store copies under new keys. `_layouts` gains them afterwards."""

    def _broadcast(self, values: Mapping[Key, Value], outputs: Outputs) -> None:
        """Act as `_init` and then `_pull`, with no other worker's push in between."""
        self._init(values)
        self._pull(outputs)

    @abc.abstractmethod
    def _push(self, pushes: Pushes, average: bool) -> None:
        """Contribute once to each key. Values come in the key's dtype, or all in its widened one."""

    @abc.abstractmethod
    def _pull(self, outputs: Outputs) -> None:
        """Overwrite the outputs, which may be strided and on any device."""

    def _pushpull(self, pushes: Pushes, outputs: Outputs, average: bool) -> None:
        """Act as `_push` and then `_pull`, even where outputs share memory with pushed values."""
        self._push(pushes, average)
        self._pull(outputs)

    @abc.abstractmethod
    def _pull_rows(self, key: Key, rows: Rows) -> Dense:
        """Give sorted, distinct rows of a key, on any device."""

    @abc.abstractmethod
    def _assign(self, values: Mapping[Key, Dense]) -> None:
        """Overwrite stored values with rank 0's, as `Slot.assign` does. Every worker's next pull sees them."""

    @abc.abstractmethod
    def _set_optimizer(self, optimizer: Optimizer) -> None:
        """Make it the rule of all keys, later ones included, and drop all state and all rules of single keys."""

    @abc.abstractmethod
    def _retune(self, rules: Mapping[Key, Rule]) -> None:
        """Give some keys a rule of their own for this worker's later pushes, keeping their state."""

    @abc.abstractmethod
    def _export_states(self, wanted: Sequence[Key]) -> dict[Key, State | None]:
        """Give host copies of states, in the keys' shapes, as fresh as a pull. One worker may call it alone."""

    @abc.abstractmethod
    def _import_states(self, states: Mapping[Key, State | None]) -> None:
        """Replace states with copies of rank 0's."""

    def _allgather(self, payload: bytes) -> list[bytes]:
        """Block until every worker has called it, and give their small payloads in rank order."""
        return [payload]

    @abc.abstractmethod
    def _close(self) -> None:
        """Release resources. Called once."""


def _check_priority(priority: object) -> None:
    """It has no effect, so an argument that strayed into its place would go unnoticed."""
    if type(priority) is not int and not isinstance(priority, np.integer):
        raise ArgumentError(f"priority must be a whole number, not {priority!r:.60}. Name the argument that you meant.")


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise ArgumentError(f"The argument {name} is required.")
    return value


def _split(groups: Mapping[Key, Sequence[Value]]) -> tuple[Outputs, list[tuple[Key, RowSparse]]]:
    """Part dense outputs from row-sparse ones."""
    by_rows = [(key, out) for key, targets in groups.items() for out in targets if isinstance(out, RowSparse)]
    if not by_rows:
        return cast(Outputs, groups), []
    dense = {key: [out for out in targets if not isinstance(out, RowSparse)] for key, targets in groups.items()}
    return {key: targets for key, targets in dense.items() if targets}, by_rows


def _ids_for_each(row_ids: Any, count: int) -> list[Any]:
    if not isinstance(row_ids, list | tuple) or not any(hasattr(ids, "__len__") for ids in row_ids):
        return [row_ids] * count
    each = [ids for item in row_ids for ids in (item if _is_list_of_arrays(item) else [item])]
    if len(each) not in (1, count):
        raise ArgumentError(f"{count} outputs need one array of row ids or {count}, not {len(each)}.")
    return each * count if len(each) == 1 else each


def _is_list_of_arrays(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(hasattr(ids, "__len__") for ids in item)
