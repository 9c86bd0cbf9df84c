"""Store scenarios, on `mxnet.kv`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import mxnet as mx

from kvproof.guest import Store, World
from kvproof.guest.drivers.mxnet import arrays, job, optimizers

if TYPE_CHECKING:
    from kvproof.guest.protocol.operations import Optimizer
    from kvproof.guest.protocol.store_scenario import Key
    from kvproof.guest.recipes import Array


class MXNetStore(Store):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._contexts = arrays.contexts(world)
        self._store = mx.kv.create(world.kvstore)
        job.confirm(self._store, world)

    def _call(self, verb: str, keys: list[Key], **lists: list[Any]) -> None:
        """Call a verb as users write it: a lone key is not put in a list."""
        if len(keys) == 1:
            getattr(self._store, verb)(keys[0], **{name: each[0] for name, each in lists.items()})
        else:
            getattr(self._store, verb)(keys, **lists)

    def gpu_of(self, buffer: Any) -> int | None:
        return arrays.card_of(buffer)

    def init(self, keys: list[Key], values: list[Any]) -> None:
        self._call("init", keys, value=values)

    def broadcast(self, keys: list[Key], values: list[Any], outs: list[list[Any]]) -> None:
        self._call("broadcast", keys, value=values, out=outs)

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        self._call("push", keys, value=values)

    def pull(self, keys: list[Key], outs: list[list[Any]]) -> None:
        self._call("pull", keys, out=outs)

    def pushpull(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._call("pushpull", keys, value=values, out=outs)

    def row_sparse_pull(self, keys: list[Key], outs: list[list[Any]], rows: Array) -> None:
        ids = arrays.to_device(rows, "int64", mx.cpu())
        for key, buffers in zip(keys, outs):  # one array of ids serves the outputs of one key
            self._store.row_sparse_pull(key, out=buffers, row_ids=ids)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._store.set_optimizer(mx.optimizer.create(optimizer.name, **optimizers.arguments(optimizer)))
        self.barrier()  # each worker's call replaces the servers' optimizer, and its state

    def set_updater(self, note: Callable[[str, str], None]) -> None:
        def add(key: Key, summed: Any, stored: Any) -> None:
            note(arrays.memory_of(summed), arrays.memory_of(stored))
            stored += summed

        self._store._set_updater(add)

    def compress(self, threshold: float) -> None:
        self._store.set_gradient_compression(optimizers.two_bit(threshold))
        self.barrier()  # only rank 0 tells the servers

    def barrier(self) -> None:
        self._store._barrier()

    def _context(self, device: int | None) -> Any:
        return mx.cpu() if device is None else self._contexts[device]

    def array(self, values: Array, dtype: str, device: int | None) -> Any:
        return arrays.to_device(values, dtype, self._context(device))

    def sparse_array(self, rows: Array, data: Array, shape: tuple[int, ...], device: int | None) -> Any:
        if not len(rows):
            return mx.nd.sparse.zeros("row_sparse", shape, ctx=self._context(device))
        return mx.nd.sparse.row_sparse_array((data, rows), shape=shape, ctx=self._context(device))

    def read(self, buffer: Any) -> Any:
        if buffer.stype == "default":
            return buffer.asnumpy()
        buffer.wait_to_read()
        return buffer.indices.asnumpy(), buffer.data.asnumpy()

    def write(self, buffer: Any, values: Array) -> None:
        buffer[:] = values

    def wait(self) -> None:
        mx.nd.waitall()
