"""The PyTorch driver: one process for each device, on gloo or NCCL.

Classes and functions of torch are looked up when they are used, so that a patch of torch takes effect.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from kvproof.guest import Driver, KVStore, Unobservable, World
from kvproof.guest.drivers.torch import job, optimizers, release

_OWN_LOOP = "torch leaves this to the user's loop"
_NO_SERVER = "torch has no parameter server"
_NO_NAMES = "collectives are matched by their order, and have no names"
_STORE_LACKS = {
    **dict.fromkeys(("keys_by_name", "refusals", "dtype_refusals"), _NO_NAMES),
    **dict.fromkeys(("set_optimizer", "set_updater", "compress", "duplicate_messages"), _NO_SERVER),
    "long_lists": "a collective takes one tensor from each rank",
}
_TRAINING_LACKS = {
    **dict.fromkeys(("update_on_kvstore", "placement", "capitals"), _NO_SERVER),
    **dict.fromkeys(("loss", "evaluate"), _OWN_LOOP),
    "fit_from": "torch's sampler keeps no position; that is left to the user's loop",
    "keys_by_name": "every rank must register its parameters in one order",
    "ftml": "torch.optim has no FTML",
    "compression": "torch has no 2-bit compression",
    "multi_precision": "of torch's wrappers, only FSDP2 keeps master weights",
    "same_optimizer": "a torch optimizer belongs to the parameters that it was built with",
    "schedule_base": "a torch scheduler always takes its base learning rate from the optimizer",
    "shifted": "a rank keeps its one device",
}
_FEATURES = ("float16", "bfloat16", "float64", "dead_peers", "strict_entry")
_TRAINING_FEATURES = ("clip_norm", "clip_gradient", "skip_nonfinite", "unused", "frozen", "tied", "buffer", "resize")
_NETWORK_FEATURES = (
    *("network", "rms_norm", "layer_norm", "padding_token", "experts", "counter", "shared_weights"),
    *("losses", "evaluation_pass"),
)
# Imported late: the drivers of the libraries that stand on torch load this package, and need none of them.
_OWN_MODULES = ("collectives", "replicated", "settings", "sharded")


class Torch(Driver):
    packages = ("torch",)

    def preload(self) -> None:
        importlib.import_module("torch._dynamo")  # the first optimizer would, and it costs as much as torch itself
        importlib.import_module("fsspec")  # and the first checkpoint this
        for name in (*_OWN_MODULES, "layouts") if release.has_layouts() else _OWN_MODULES:
            importlib.import_module(f"{__name__}.{name}")

    def kvstores(self) -> Mapping[str, KVStore]:
        from kvproof.guest.drivers.torch import collectives, replicated, settings, sharded

        on_gpu = torch.cuda.is_available()
        on_nccl = job.ON_GPUS if on_gpu else {}
        two_phase = KVStore(
            store=collectives.TwoPhase,
            features=_FEATURES,
            lacks={**on_nccl, **_STORE_LACKS, "sparse_array": "only `all_reduce` takes sparse tensors"},
            process_per_device=True,
            own_gpus=True,
        )
        all_reduce = replace(
            two_phase,
            store=collectives.AllReduce,
            lacks={**on_nccl, **_STORE_LACKS},
            entry_points={"init_process_group": self._enter},
            settings=dict.fromkeys(settings.READERS, ""),
            own_gpus=False,
        )
        lacks = {**on_nccl, **_TRAINING_LACKS}
        ddp = replace(
            all_reduce,
            store=None,
            trainer=replicated.Replicated,
            features=(*_FEATURES, *optimizers.FEATURES, *_TRAINING_FEATURES, *_NETWORK_FEATURES, "sparse"),
            lacks=lacks,
            conventions={**optimizers.CONVENTIONS, "schedule_on_skip": "advanced", "padding": "replicas"},
            tunings=replicated.DDP_TUNINGS,
            entry_points={"init_process_group": self._enter, "wrapping": self._wrap},
            optimizer_defaults=optimizers.DEFAULTS,
        )
        plain = [feature for feature in ddp.features if feature not in _NETWORK_FEATURES]
        zero = replace(ddp, trainer=replicated.Zero, features=plain, tunings=replicated.ZERO_TUNINGS)
        lacks = {**lacks, "run_out": "Join does not support FSDP2", "sparse": "FSDP2 takes only dense gradients"}
        del lacks["multi_precision"]
        fsdp2 = replace(
            ddp,
            trainer=sharded.Sharded,
            features=(*ddp.features, "multi_precision"),
            axes={"shard": -1},
            lacks=lacks,
            conventions={**ddp.conventions, "unused": "zero"},
            tunings=sharded.TUNINGS,
            own_gpus=True,
        )
        obstacle = release.fsdp2_obstacle(on_gpu=on_gpu)
        if obstacle:
            fsdp2 = replace(fsdp2, lacks={**lacks, "trainer": obstacle})
        found = {"collectives": all_reduce, "two_phase": two_phase, "ddp": ddp, "zero": zero, "fsdp2": fsdp2}
        if obstacle or not release.has_layouts():
            return found
        from kvproof.guest.drivers.torch import layouts

        return {**found, "fsdp2": replace(fsdp2, loads=["tp2"]), **layouts.kvstores(fsdp2)}

    def lack_is_lasting(self, feature: str) -> bool:
        return feature != "trainer" and not job.lacks_on_these_gpus(feature)  # FSDP2 depends on the release

    def gpus(self) -> int:
        return release.count_gpus()

    def variables(self, world: World) -> Mapping[str, str]:
        return job.variables(world)

    def _enter(self, world: World) -> int:
        size = job.join(world, launched=self.launched)
        if self.launched and world.gpus and dist.get_backend() == "gloo" and self.kvstores()[world.kvstore].own_gpus:
            raise Unobservable(f"{world.kvstore} needs a GPU for each device, and the launcher has put two on one")
        return size

    def _wrap(self, world: World) -> None:
        """Wrap a model as a library does: in the job that exists, or else in a new one."""
        from kvproof.guest.drivers.torch import settings

        if not dist.is_initialized():
            self._enter(world)
        settings.run_a_pass(world)

    def join(self, world: World) -> int:
        from kvproof.guest.drivers.torch import settings

        self._single_device = settings.read()
        return self._enter(world)

    def setting(self, world: World, name: str) -> tuple[object, object]:
        from kvproof.guest.drivers.torch import settings

        settings.run_a_pass(world)
        return self._single_device[name], settings.read()[name]

    def probe(self, world: World) -> float:
        value = torch.tensor([dist.get_rank() + 1.0], device=job.device(world))
        dist.all_reduce(value)
        return float(value)

    def leave(self, world: World) -> None:
        dist.destroy_process_group()

    def communicators(self, world: World) -> int:
        return int(dist.get_pg_count())
