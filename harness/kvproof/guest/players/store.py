"""Plays a store scenario."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kvproof.guest import recipes
from kvproof.guest.contract import ContractError
from kvproof.guest.players.optional import FullStore
from kvproof.guest.players.session import Session, as_array
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol.observations import BARRIER, ROWS, UPDATER_CALLS, VALUE, BarrierTimes, UpdaterCall
from kvproof.guest.protocol.operations import Die


class _Player:
    def __init__(self, session: Session, store: FullStore) -> None:
        self._session, self._store = session, store
        self._buffers: dict[str, Any] = {}  # the framework's own
        self._sparse: set[str] = set()
        self._known_keys: set[ops.Key] = set()
        self.updater_calls: list[UpdaterCall] | None = None

    def _create(self, operation: ops.Create) -> None:
        recipe, values, device = operation.recipe, recipes.make(operation.recipe), operation.device
        if recipe.rows is None:
            buffer = self._store.array(values, recipe.dtype, device)
            if buffer is not None and device is not None:
                self._session.whereabouts.note(lambda: {device: self._store.gpu_of(buffer)})
        else:
            rows = np.array(recipe.rows, dtype=np.int64)
            buffer = self._store.sparse_array(rows, values, tuple(recipe.shape), device)
            self._sparse.add(operation.buffer)
        if buffer is None:
            raise ContractError("array() returned None, and a buffer is expected")
        self._buffers[operation.buffer] = buffer

    def _read(self, operation: ops.Read) -> None:
        value = self._store.read(self._buffers[operation.buffer])
        if operation.buffer in self._sparse:
            if not (isinstance(value, tuple) and len(value) == 2):
                raise ContractError("read() of a row-sparse buffer must return (rows, data)")
            self._session.observe(ROWS, as_array(value[0], "read()").tolist())
            value = value[1]
        self._session.observe(VALUE, as_array(value, "read()"))

    def _call(self, operation: ops.Call) -> None:
        values = [[self._buffers[name] for name in names] for names in operation.values]
        outs = [[self._buffers[name] for name in names] for names in operation.outs]
        arguments: list[object] = [list(operation.keys)]
        if values:
            arguments.append([each[0] for each in values] if operation.verb in ("init", "broadcast") else values)
        if outs:
            arguments.append(outs)
        if operation.verb == "row_sparse_pull":
            arguments.append(np.array(operation.rows, dtype=np.int64))
        verb = getattr(self._store, operation.verb)
        self._session.progress()
        if operation.refused:

            def call_and_wait() -> None:
                verb(*arguments)
                self._store.wait()

            self._session.attempt(call_and_wait, unknown_keys=set(operation.keys) - self._known_keys)
            return
        self._known_keys.update(operation.keys)
        if verb(*arguments) is not None and operation.verb == "pull":
            raise ContractError("pull() returned a value. It must write into `outs`, in place, and return None.")

    def _set_updater(self) -> None:
        calls: list[UpdaterCall] = []
        self.updater_calls = calls
        self._store.set_updater(lambda summed, stored: calls.append(UpdaterCall(str(summed), str(stored))))

    def _barrier(self) -> None:
        entered = self._session.tick()
        self._store.barrier()
        self._session.observe(BARRIER, BarrierTimes(entered, self._session.tick()))

    def perform(self, operation: ops.StoreOperation) -> None:
        if isinstance(operation, ops.Create):
            self._create(operation)
        elif isinstance(operation, ops.Read):
            self._read(operation)
        elif isinstance(operation, ops.Call):
            self._call(operation)
        elif isinstance(operation, ops.Overwrite):
            self._store.wait()
            self._store.write(self._buffers[operation.buffer], recipes.make(operation.recipe))
        elif isinstance(operation, ops.SetOptimizer):
            self._store.set_optimizer(operation.optimizer)
        elif isinstance(operation, ops.SetUpdater):
            self._set_updater()
        elif isinstance(operation, ops.Compress):
            self._store.compress(operation.threshold)
        elif isinstance(operation, ops.Barrier):
            self._barrier()
        elif isinstance(operation, ops.Wait):
            self._store.wait()
        elif isinstance(operation, ops.Duplicate):
            self._store.duplicate_messages()
        else:
            self._session.perform(operation)


def play(session: Session, operations: Sequence[ops.StoreOperation]) -> None:
    assert session.kvstore.store is not None
    store = session.kvstore.store(session.world)
    player = _Player(session, cast(FullStore, store))
    # A scenario need not use every device.
    devices, zero = range(session.world.devices), np.zeros(1, "float32")
    session.whereabouts.note(lambda: {each: store.gpu_of(store.array(zero, "float32", each)) for each in devices})
    for session.operation, operation in enumerate(operations):
        player.perform(operation)
    session.operation = len(operations)
    if any(isinstance(operation, Die) for operation in operations):
        return
    session.progress()
    store.wait()
    if player.updater_calls is not None:
        session.observe(UPDATER_CALLS, player.updater_calls)
    store.close()
