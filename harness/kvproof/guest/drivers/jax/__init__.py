"""The JAX driver, with optax and orbax: several CPU devices in a process, and several processes over gloo.

Importing JAX starts no backend. Each rank starts its own in `join`, with its world's number of devices.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.backend import clear_backends

from kvproof.guest import Driver, KVStore, Unobservable, World
from kvproof.guest.drivers.jax import job, optimizers
from kvproof.guest.drivers.jax.collectives import Collectives
from kvproof.guest.drivers.jax.trainers import Jit, JitWithMultiSteps, Pmap, ShardMap

_FEATURES = (
    *("float16", "bfloat16", "float64", "clip_norm", "clip_gradient", "skip_nonfinite", "resize"),
    *("unused", "frozen", "tied", "network", "rms_norm", "experts", "losses"),
    *optimizers.FEATURES,
)
_LACKS = {
    **dict.fromkeys(
        ("update_on_kvstore", "placement", "capitals", "set_optimizer", "set_updater", "duplicate_messages"),
        "JAX has no parameter server",
    ),
    **dict.fromkeys(
        ("keys_by_name", "refusals", "dtype_refusals"), "collectives are matched by their order, and have no names"
    ),
    **dict.fromkeys(("pushpull", "broadcast"), "JAX has no such call beside those that push and init make"),
    **dict.fromkeys(("fit", "fit_and_save", "fit_from", "evaluate", "run_out"), "JAX has no sampler and no loop"),
    **dict.fromkeys(
        ("step_again", "same_optimizer", "evaluation_pass", "buffer", "counter"),
        "gradients and state are arguments of pure functions, so JAX keeps none between calls",
    ),
    **dict.fromkeys(("sparse", "sparse_array", "row_sparse_pull"), "gradients and collectives are dense in JAX"),
    **dict.fromkeys(("compress", "compression"), "JAX has no 2-bit compression"),
    "long_lists": "a collective takes one array from each device",
    "ftml": "optax has no FTML",
    "multi_precision": "optax leaves master weights to the user's loop",
    "schedule_base": "an optax schedule takes the place of the learning rate",
    "shifted": "a mesh takes all of a world's devices",
    "dead_peers": "JAX ends all processes when one dies",
}
_ONE_PROCESS = {**_LACKS, "common_start": "one process puts the same array on every device"}


class Jax(Driver):
    packages = ("jax", "jaxlib", "optax", "orbax-checkpoint")

    def preload(self) -> None:
        jax.config.update("jax_platforms", "cpu")  # so that it looks for no other hardware
        if not self.launched:
            job.share_programs()

    def lack_is_lasting(self, feature: str) -> bool:
        return True

    def gpus(self) -> int:
        raise Unobservable("the JAX driver uses only CPU devices")

    def kvstores(self) -> Mapping[str, KVStore]:
        jit = KVStore(
            trainer=Jit,
            features=_FEATURES,
            lacks=_ONE_PROCESS,
            conventions=optimizers.CONVENTIONS,
            optimizer_defaults=optimizers.DEFAULTS,
        )
        shard_map = replace(jit, trainer=ShardMap)
        # With a second axis, be it 1 long, a layout needs two devices. On one, these would only repeat `jit`.
        return {
            "jit": replace(jit, trainer=JitWithMultiSteps, tunings=("summed_steps",), loads=("jit-fsdp-tp2",)),
            "jit-fsdp": replace(jit, axes={"data": 1, "shard": -1}, tunings=("one_program+donation",), loads=("pmap",)),
            "jit-fsdp-tp2": replace(
                jit, axes={"shard": -1, "tensor": 2}, tunings=("one_program+donation+remat",), loads=("jit-fsdp",)
            ),
            "shard_map": replace(
                shard_map, axes={"data": -1, "shard": 1}, store=Collectives, tunings=("grad_outside",)
            ),
            "shard_map-tp2": replace(shard_map, axes={"data": -1, "tensor": 2}, tunings=("grad_outside+remat",)),
            "pmap": replace(jit, trainer=Pmap, tunings=("donation+multi_steps",)),
            "multihost-fsdp4": replace(
                jit,
                axes={"shard": 4},
                distributed=True,
                store=Collectives,
                features=(*_FEATURES, "strict_entry"),
                lacks=_LACKS,
                entry_points={"initialize": self._enter},
                loads=("jit",),
            ),
        }

    def variables(self, world: World) -> Mapping[str, str]:
        return job.variables()

    def _enter(self, world: World) -> int:
        if self.launched:
            raise Unobservable("the JAX driver starts its own processes, and takes no launcher")
        if self.kvstores()[world.kvstore].distributed:
            job.connect(world)
        return job.start(world)

    def join(self, world: World) -> int:
        return self._enter(world)

    def probe(self, world: World) -> float:
        return float(multihost_utils.process_allgather(np.float32(jax.process_index() + 1)).sum())

    def leave(self, world: World) -> None:
        jax.distributed.shutdown()
        clear_backends()
