"""The job of a library on torch: a process for each device, or one plain process for one device."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from kvproof.guest import Driver, KVStore, Unobservable, World, cuda
from kvproof.guest.drivers.torch import job, optimizers, release, settings

_FEATURES = (
    *optimizers.FEATURES,
    *("float16", "bfloat16", "float64", "unused", "frozen", "tied", "buffer", "sparse"),
    *("clip_norm", "clip_gradient", "skip_nonfinite", "resize", "dead_peers"),
)
_REASONS = {
    "the library has no parameter server": (
        *("set_optimizer", "set_updater", "compress", "compression", "duplicate_messages"),
        *("update_on_kvstore", "placement", "capitals"),
    ),
    "its collectives take one dense, unnamed tensor from each rank": (
        *("keys_by_name", "refusals", "dtype_refusals", "long_lists", "sparse_array"),
    ),
    "its optimizers and schedulers are torch's, which have no such thing": ("ftml", "same_optimizer", "schedule_base"),
    "its mixed precision casts operations, and keeps no second copy of the weights": ("multi_precision",),
    "the loop gives every batch's mean the same weight, and an empty batch has no mean": ("empty_batches",),
    "the library gives every rank the same number of batches": ("run_out",),
    "the library has no models of its own": ("stock",),
    "a rank keeps its one device": ("shifted",),
    "the library adopts torch's job, whose restart the target torch checks": ("leave",),
}


def is_distributed(world: World) -> bool:
    """One device is run as users run it, with no process group, unless a launcher shows it several cards."""
    return world.ranks > 1 or (world.gpus > 0 and torch.cuda.device_count() > 1)


class LibraryDriver(Driver):
    """The libraries adopt a process group that exists, so none of them opens torch's TCP store on every address."""

    def enter(self, world: World) -> int:
        """Have the library set a small model up for training, and return its count of processes."""
        raise NotImplementedError

    def completed(self, kvstore: KVStore, *, entry_point: str) -> KVStore:
        """Add to a kvstore type what holds for every such library."""
        lacks: Mapping[str, str] = {
            **{feature: reason for reason, features in _REASONS.items() for feature in features},
            **(job.ON_GPUS if torch.cuda.is_available() else {}),
            **kvstore.lacks,
        }
        return replace(
            kvstore,
            features=_FEATURES,
            lacks={feature: reason for feature, reason in lacks.items() if feature != "stock" or not kvstore.stock},
            conventions={**optimizers.CONVENTIONS, "weighting": "batch", **kvstore.conventions},
            process_per_device=True,
            own_gpus=True,
            entry_points={entry_point: self.join},
            settings=dict.fromkeys(settings.READERS, ""),
            optimizer_defaults=optimizers.DEFAULTS,
        )

    def preload(self) -> None:
        import torch._dynamo  # noqa: F401  # every optimizer imports it on first use

    def lack_is_lasting(self, feature: str) -> bool:
        return not job.lacks_on_these_gpus(feature)

    def gpus(self) -> int:
        return release.count_gpus()

    def variables(self, world: World) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": "1"}
        if world.ranks > 1:
            variables.update(job.variables(world))
        elif world.gpus:  # a library with no process group would take every card that it sees
            variables.update(CUDA_VISIBLE_DEVICES=cuda.name_of(0))
        return {**variables, **self._peer_access(world)}

    def _peer_access(self, world: World) -> dict[str, str]:
        """accelerate refuses cards that have none, unless its own launcher has set these."""
        if world.gpus and "accelerate" in self.packages:
            from accelerate.utils import check_cuda_p2p_ib_support

            if not check_cuda_p2p_ib_support():
                return {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
        return {}

    def join(self, world: World) -> int:
        self._single_device = settings.read()
        torch.set_num_threads(1)
        if self.launched:
            if world.gpus and torch.cuda.device_count() < job.local_ranks(world):
                raise Unobservable("the library takes a rank's number for its card's, so each rank must see them all")
            # On cards, accelerate knows a job by this variable alone, which mpirun and srun do not set.
            own = {"LOCAL_RANK": str(job.local_rank(world))} if is_distributed(world) else {}
            os.environ.update({**own, **self._peer_access(world), **os.environ})
        if is_distributed(world) and not dist.is_initialized():
            job.join(world, launched=self.launched)
        return self.enter(world)

    def setting(self, world: World, name: str) -> tuple[object, object]:
        return self._single_device[name], settings.read()[name]

    def probe(self, world: World) -> float:
        total = torch.tensor(world.rank + 1.0, device=job.device(world))
        if is_distributed(world):
            dist.all_reduce(total)
        return float(total)

    def communicators(self, world: World) -> int:
        return int(dist.get_pg_count())
