"""The collectives of `torch.distributed` as a store: `broadcast` sets a key's value, and `all_reduce` replaces it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from kvproof.guest import Store, World
from kvproof.guest.drivers.torch import job, release
from kvproof.guest.drivers.torch.model import to_numpy, to_tensor

if TYPE_CHECKING:
    from kvproof.guest.protocol.store_scenario import Key
    from kvproof.guest.recipes import Array


class Collectives(Store):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._device = job.device(world)
        self._values: dict[Key, Any] = {}

    def array(self, values: Array, dtype: str, device: int | None) -> Any:
        return to_tensor(values, dtype, "cpu" if device is None else self._device)

    def read(self, buffer: Any) -> Any:
        if buffer.is_sparse:
            merged = buffer.coalesce()
            return merged.indices()[0].cpu().numpy(), to_numpy(merged.values())
        return to_numpy(buffer)

    def write(self, buffer: Any, values: Array) -> None:
        buffer.copy_(torch.tensor(values))

    def _exchange(self, collective: Any, keys: list[Key], buffers: list[Any], **options: Any) -> None:
        """Run a collective on a copy of each buffer, all in flight together, and keep the results."""
        copies = [buffer.to(self._device, copy=True) for buffer in buffers]
        for work in [collective(copy, async_op=True, **options) for copy in copies]:
            work.wait()
        self._values.update(zip(keys, copies))

    def init(self, keys: list[Key], values: list[Any]) -> None:
        self._exchange(dist.broadcast, keys, values, src=0)

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        self._exchange(dist.all_reduce, keys, [buffer for (buffer,) in values])

    def pull(self, keys: list[Key], outs: list[list[Any]]) -> None:
        for key, buffers in zip(keys, outs):
            for buffer in buffers:
                buffer.copy_(self._values[key].to_dense())

    def _reduce_in_place(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]], operator: Any) -> None:
        for key, (value,), (out,) in zip(keys, values, outs):
            dist.all_reduce(out.copy_(value), op=operator)
            self._values[key] = out.clone()

    def pushpull(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._reduce_in_place(keys, values, outs, dist.ReduceOp.SUM)

    def average(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        release.require_collectives(self._device, "all_reduce with AVG")
        self._reduce_in_place(keys, values, outs, dist.ReduceOp.AVG)

    def broadcast(self, keys: list[Key], values: list[Any], outs: list[list[Any]]) -> None:
        self.init(keys, values)
        self.pull(keys, outs)

    def barrier(self) -> None:
        dist.barrier()


class AllReduce(Collectives):
    """gloo's `all_reduce` takes sparse tensors too. Its `broadcast` does not, so rank 0's goes round as an object."""

    def sparse_array(self, rows: Array, data: Array, shape: tuple[int, ...], device: int | None) -> Any:
        place = "cpu" if device is None else self._device
        return torch.sparse_coo_tensor(torch.tensor(rows)[None], torch.tensor(data), shape, check_invariants=True).to(
            place
        )

    def init(self, keys: list[Key], values: list[Any]) -> None:
        if not any(value.is_sparse for value in values):
            super().init(keys, values)
            return
        shared = [value.cpu().clone() for value in values]
        dist.broadcast_object_list(shared, src=0)
        self._values.update(zip(keys, (value.to(self._device) for value in shared)))

    def row_sparse_pull(self, keys: list[Key], outs: list[list[Any]], rows: Array) -> None:
        wanted = torch.tensor(rows, device=self._device).unique()
        for key, (out,) in zip(keys, outs):
            data = self._values[key].index_select(0, wanted).to_dense()
            out.copy_(torch.sparse_coo_tensor(wanted[None], data, out.shape, check_invariants=True))


class TwoPhase(Collectives):
    """The same sums from the other collectives: `reduce` then `broadcast`, and `reduce_scatter` then `all_gather`."""

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        for key, (value,) in zip(keys, values):
            root = (list(self._values).index(key) + 1) % self.world.ranks
            self._values[key] = value.to(self._device, copy=True)
            dist.reduce(self._values[key], dst=root)
            dist.broadcast(self._values[key], src=root)

    def _reduce_in_place(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]], operator: Any) -> None:
        release.require_collectives(self._device, "reduce_scatter")
        for key, (value,), (out,) in zip(keys, values, outs):
            flat = value.to(self._device).flatten()
            shards = list(torch.nn.functional.pad(flat, (0, -len(flat) % self.world.ranks)).chunk(self.world.ranks))
            own = torch.empty_like(shards[0])
            dist.reduce_scatter(own, shards, op=operator)
            gathered = [torch.empty_like(own) for _ in shards]
            dist.all_gather(gathered, own)
            self._values[key] = torch.cat(gathered)[: len(flat)].view_as(value)
            out.copy_(self._values[key])
