"""`psum` and `pmean` under `shard_map` as a store. Each device keeps its own copy of a key's value."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from kvproof.guest import Store, World
from kvproof.guest.drivers.jax import job
from kvproof.guest.drivers.jax.loop import reused

if TYPE_CHECKING:
    from kvproof.guest.protocol.store_scenario import Key
    from kvproof.guest.recipes import Array

_STACKED = PartitionSpec(job.READING)  # the devices' arrays, one after the other


@dataclass
class Buffer:
    """JAX's arrays never change, so a buffer is a place for one."""

    array: Any
    device: int


@reused
def _reduction(collective: Any, mesh: Any) -> Any:
    each = functools.partial(collective, axis_name=job.READING)
    return jax.jit(jax.shard_map(each, mesh=mesh, in_specs=_STACKED, out_specs=_STACKED))


class Collectives(Store):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        job.allow("float32")
        self._mesh, self._devices = job.mesh_of(world.layout), jax.local_devices()
        self._values: dict[Key, list[Any]] = {}

    def array(self, values: Array, dtype: str, device: int | None) -> Buffer:
        if dtype == "float64":
            job.allow(dtype)
        own = values.astype(jax.numpy.dtype(dtype))
        return Buffer(own, 0) if device is None else Buffer(jax.device_put(own, self._devices[device]), device)

    def read(self, buffer: Buffer) -> Array:
        return job.to_numpy(buffer.array)

    def write(self, buffer: Buffer, values: Array) -> None:
        buffer.array = jax.device_put(values.astype(buffer.array.dtype), self._devices[buffer.device])

    def init(self, keys: list[Key], values: list[Any]) -> None:
        for key, buffer in zip(keys, values):
            first = multihost_utils.broadcast_one_to_all(buffer.array) if self.world.ranks > 1 else buffer.array
            self._values[key] = [jax.device_put(first, device) for device in self._devices]

    def _reduce(self, collective: Any, keys: list[Key], values: list[list[Any]]) -> None:
        for key, buffers in zip(keys, values):
            first = buffers[0].array
            own = [buffer.array for buffer in buffers]
            own += [np.zeros(first.shape, first.dtype)] * (len(self._devices) - len(own))  # every device takes part
            stacked = jax.make_array_from_single_device_arrays(
                (len(first) * self._mesh.size, *first.shape[1:]),
                NamedSharding(self._mesh, _STACKED),
                jax.device_put(own, self._devices),
            )
            reduced = _reduction(collective, self._mesh)(stacked).block_until_ready()
            self._values[key] = [shard.data for shard in reduced.addressable_shards]

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        self._reduce(jax.lax.psum, keys, values)

    def pull(self, keys: list[Key], outs: list[list[Any]]) -> None:
        for key, buffers in zip(keys, outs):
            for buffer in buffers:
                buffer.array = self._values[key][buffer.device]

    def average(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._reduce(jax.lax.pmean, keys, values)
        self.pull(keys, outs)

    def barrier(self) -> None:
        multihost_utils.sync_global_devices("barrier")
