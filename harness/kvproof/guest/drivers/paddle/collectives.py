"""The collectives of `paddle.distributed` as a store. They work in place, on one tensor at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import paddle
import paddle.distributed as dist

from kvproof.guest import Store, Unobservable, World
from kvproof.guest.drivers.paddle.model import card_of, to_numpy

if TYPE_CHECKING:
    from kvproof.guest.protocol.store_scenario import Key
    from kvproof.guest.recipes import Array


class Collectives(Store):
    def __init__(self, world: World) -> None:
        if world.ranks == 1:
            raise Unobservable("Paddle makes no process group for one process, and warns that it does not")
        super().__init__(world)
        self._held: dict[Key, Any] = {}

    def array(self, values: Array, dtype: str, device: int | None) -> Any:
        return paddle.to_tensor(values).astype(dtype)

    def read(self, buffer: Any) -> Any:
        return to_numpy(buffer)

    def write(self, buffer: Any, values: Array) -> None:
        paddle.assign(paddle.to_tensor(values).astype(buffer.dtype), buffer)

    def gpu_of(self, buffer: Any) -> int | None:
        return card_of(buffer)

    def init(self, keys: list[Key], values: list[Any]) -> None:
        for key, value in zip(keys, values):
            self._held[key] = value.clone()
            dist.broadcast(self._held[key], src=0)

    def push(self, keys: list[Key], values: list[list[Any]], operator: Any = dist.ReduceOp.SUM) -> None:
        for key, (value,) in zip(keys, values):
            self._held[key] = value.clone()
            dist.all_reduce(self._held[key], op=operator)

    def pull(self, keys: list[Key], outs: list[list[Any]]) -> None:
        for key, (out,) in zip(keys, outs):
            paddle.assign(self._held[key], out)

    def pushpull(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        """Unlike `push`, this has all its reductions in flight together."""
        self._held.update((key, value.clone()) for key, (value,) in zip(keys, values))
        for task in [dist.all_reduce(self._held[key], sync_op=False) for key in keys]:
            task.wait()
        self.pull(keys, outs)

    def broadcast(self, keys: list[Key], values: list[Any], outs: list[list[Any]]) -> None:
        self.init(keys, values)
        self.pull(keys, outs)

    def average(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self.push(keys, values, dist.ReduceOp.AVG)
        self.pull(keys, outs)

    def barrier(self) -> None:
        dist.barrier()
