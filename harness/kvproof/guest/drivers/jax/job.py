"""A world's CPU devices and processes, and the passage of arrays between numpy and JAX."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from kvproof.guest import Layout, World

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array

_LOOPBACK = "127.0.0.1"
# Compiling is most of a scenario's cost. These flags cut it to a fifth, and leave the partitioning as it is.
_QUICK_COMPILING = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
)
READING = ("data", "shard")  # the mesh's axes along which devices read different batches


def connect(world: World) -> None:
    """Join the other processes. JAX is told everything, so that it asks no cluster, and listens only on loopback."""
    address = f"{_LOOPBACK}:{world.ports[0]}"
    jax.distributed.initialize(
        address, world.ranks, world.rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    _keep_gloo_on_loopback()


def start(world: World) -> int:
    """Make this process's devices, and return the number of processes."""
    jax.config.update("jax_num_cpu_devices", world.devices)
    return int(jax.process_count())


def _keep_gloo_on_loopback() -> None:
    """gloo would listen on the address of the host's name, and JAX has no option that says otherwise."""
    runtime: Any = importlib.import_module("jaxlib._jax")
    runtime.make_gloo_tcp_collectives = functools.partial(runtime.make_gloo_tcp_collectives, hostname=_LOOPBACK)


def variables() -> dict[str, str]:
    return {"XLA_FLAGS": os.environ.get("XLA_FLAGS", " ".join(_QUICK_COMPILING)), "no_grpc_proxy": _LOOPBACK}


def share_programs() -> None:
    """Let worlds share what they compile, through the temporary folder that kvproof makes and removes for a target."""
    jax.config.update("jax_compilation_cache_dir", tempfile.mkdtemp(prefix="jax-programs-"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@functools.lru_cache(maxsize=None)
def mesh_of(layout: Layout) -> Any:
    devices = np.array(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))
    return Mesh(devices.reshape(layout.data, layout.shard, layout.tensor), (*READING, "tensor"))


def allow(dtype: str) -> None:
    """Turn 64-bit types on only where they are asked for, since JAX's default is to have none."""
    jax.config.update("jax_enable_x64", dtype == "float64")


def placed(values: Any, sharding: Any) -> Any:
    """Return a global array, of which this process fills in only its own devices' parts."""
    whole = np.array(values)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def to_numpy(array: Any) -> Array:
    """Return a copy of an array that one device holds."""
    values: Array = np.array(array)
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values
