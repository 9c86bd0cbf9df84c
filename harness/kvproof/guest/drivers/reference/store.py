"""Store scenarios on a kvref store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import kvref
from kvproof.guest import Store, World
from kvproof.guest.drivers.reference.values import card_of, optimizer_of, plain, typed
from kvref.cluster.link import Link

if TYPE_CHECKING:
    from kvproof.guest.protocol.operations import Optimizer
    from kvproof.guest.protocol.store_scenario import Key
    from kvproof.guest.recipes import Array


class ReferenceStore(Store):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._devices = kvref.devices(world.devices)
        self._store = kvref.create(world.kvstore)

    def array(self, values: Array, dtype: str, device: int | None) -> Any:
        return typed(values, dtype) if device is None else kvref.array(values, self._devices[device], dtype)

    def sparse_array(self, rows: Array, data: Array, shape: Sequence[int], device: int | None) -> Any:
        return kvref.RowSparse(rows, self.array(data, "float32", device), shape)

    def read(self, buffer: Any) -> Any:
        return (buffer.indices, plain(buffer.data)) if isinstance(buffer, kvref.RowSparse) else plain(buffer)

    def write(self, buffer: Any, values: Array) -> None:
        buffer[...] = kvref.array(values, buffer.device, buffer.dtype) if isinstance(buffer, kvref.Array) else values

    def gpu_of(self, buffer: Any) -> int | None:
        return card_of(buffer)

    def init(self, keys: list[Key], values: list[Any]) -> None:
        self._store.init(keys, values)

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        self._store.push(keys, values)

    def pull(self, keys: list[Key], outs: list[list[Any]]) -> None:
        self._store.pull(keys, out=outs)

    def pushpull(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._store.pushpull(keys, values, out=outs)

    def average(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._store.pushpull(keys, values, out=outs, average=True)

    def broadcast(self, keys: list[Key], values: list[Any], outs: list[list[Any]]) -> None:
        self._store.broadcast(keys, values, out=outs)

    def row_sparse_pull(self, keys: list[Key], outs: list[list[Any]], rows: Array) -> None:
        self._store.row_sparse_pull(keys, out=outs, row_ids=rows)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._store.set_optimizer(optimizer_of(optimizer))

    def set_updater(self, note: Callable[[object, object], None]) -> None:
        def add(key: Key, summed: Any, stored: Any) -> None:
            devices = [each.device if isinstance(each, kvref.Array) else "host" for each in (summed, stored)]
            note(*devices)
            self.write(
                stored, plain(stored) + plain(summed)
            )  # by way of the host, so that a wrong device is only noted

        self._store.set_updater(add)

    def compress(self, threshold: float) -> None:
        self._store.set_gradient_compression({"type": "2bit", "threshold": threshold})

    def barrier(self) -> None:
        self._store.barrier()

    def duplicate_messages(self) -> None:
        send = Link.send

        def twice(link: Link, *message: Any) -> None:
            send(link, *message)
            send(link, *message)

        Link.send = twice  # type: ignore[method-assign, assignment]

    def close(self) -> None:
        self._store.close()
