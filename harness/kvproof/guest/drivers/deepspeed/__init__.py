"""The driver for DeepSpeed on the CPU: the four ZeRO stages, and the pipeline engine."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from kvproof.guest import KVStore, Unobservable, World
from kvproof.guest.drivers.deepspeed import config, pipeline
from kvproof.guest.drivers.deepspeed.library import deepspeed
from kvproof.guest.drivers.deepspeed.trainer import zero_stage
from kvproof.guest.drivers.deepspeed.zero import ZeroTrainer
from kvproof.guest.drivers.on_torch.driver import LibraryDriver
from kvproof.guest.drivers.torch import job, optimizers, settings

if TYPE_CHECKING:
    _Reasons = Mapping[str, Sequence[str]]  # why some features are lacking

_FEATURES = (
    *optimizers.FEATURES,
    *("float16", "bfloat16", "multi_precision", "clip_norm", "skip_nonfinite", "dead_peers"),
    *("unused", "frozen", "tied", "buffer", "sparse", "resize"),
    *("network", "rms_norm", "counter", "losses", "evaluation_pass"),
)
_REASONS = {
    "DeepSpeed has no parameter server": ("update_on_kvstore", "placement", "capitals", "compression"),
    "its collectives are torch's, which the target torch checks": ("store", "leave"),
    "its optimizers and schedulers are torch's, which have no such thing": ("ftml", "same_optimizer", "schedule_base"),
    "DeepSpeed trains in 32 or 16 bits": ("float64",),
    "DeepSpeed clips only by the global norm": ("clip_gradient",),
    "DeepSpeed needs the same number of batches on every rank": ("run_out",),
    "DeepSpeed has no models of its own": ("stock",),
    "DeepSpeed leaves metrics and the position in the data to its user": ("evaluate", "fit_and_save", "fit_from"),
    "a rank keeps its one device": ("shifted",),
}
_UNDER_ZERO = {"ZeRO takes no sparse gradients": ("sparse",), "the loader is that of zero0": ("fit",)}
_WITHOUT_A_PIPELINE = {"only the pipeline engine reports a loss": ("loss",)}
_IN_A_PIPELINE = {
    "`train_batch` runs all passes and the update in one call": ("step_again", "evaluation_pass"),
    "the stages' buffers have one shape for all micro-batches": ("uneven_batches", "empty_batches"),
    "the pipeline engine's loader repeats for ever, and has no epochs": ("fit",),
    "the driver's stages take dense weights only": ("sparse",),
}
_RULES = ("nag", "adamax", "rmsprop", "adagrad", "linear_schedule")
_LAYERS = ("losses", "rms_norm")
_CLIPPING = "gradient_clipping"
_UNLIMITED = "no limit"
_LARGE_GRADIENT = 2.0**10
_LATE_IMPORTS = ("deepspeed.runtime.zero.muon.original_muon", "deepspeed.checkpoint.ds_to_universal")


def _left_to(kvstore: str, *features: str) -> _Reasons:
    return {f"this layout adds nothing to what {kvstore} shows of it": features}


def _bare_engine(world: World) -> Any:
    """Return an engine for one weight of zero and SGD at a rate of 1, with every option unset that can be."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    return deepspeed.initialize(model=layer, optimizer=optimizer, config=config.least(zero_stage(world)))[0]


def _gradient_applied(world: World) -> float:
    engine = _bare_engine(world)
    engine.backward(engine(torch.full((1,), _LARGE_GRADIENT)).sum())
    engine.step()
    with deepspeed.zero.GatheredParameters([engine.module.weight]):
        applied = -float(engine.module.weight.detach())
    engine.destroy()
    return applied


class DeepSpeedDriver(LibraryDriver):
    packages = ("torch", "deepspeed")

    def _kvstore(self, *reasons: _Reasons, **declared: Any) -> KVStore:
        return KVStore(
            features=_FEATURES,
            lacks={each: why for table in (_REASONS, *reasons) for why, features in table.items() for each in features},
            conventions={**optimizers.CONVENTIONS, "unused": "zero", "padding": "replicas", "drop_last": "padded"},
            process_per_device=True,
            entry_points={"initialize": self.join},
            **{"settings": dict.fromkeys(settings.READERS, ""), **declared},
        )

    def _zero(self, *reasons: _Reasons, **declared: Any) -> KVStore:
        return self._kvstore(_WITHOUT_A_PIPELINE, *reasons, trainer=ZeroTrainer, **declared)

    def _pipeline(self, *reasons: _Reasons, **declared: Any) -> KVStore:
        trainer = pipeline.PipelineTrainer
        return self._kvstore(_IN_A_PIPELINE, *reasons, trainer=trainer, batch_multiple=pipeline.PIECES, **declared)

    def kvstores(self) -> dict[str, KVStore]:
        reduced = ("loose_gradients+all_reduce", "float32_accumulation")
        partitioned = ("offload", "small_buckets+overlap", *reduced)
        as_in_pp2, two_stages = _left_to("pp2", *_RULES, *_LAYERS), {"data": -1, "pipeline": 2}
        return {
            "zero0": self._zero(
                tunings=("predivide", "prescale+set_train_batch_size"),
                settings=dict.fromkeys([*settings.READERS, _CLIPPING], ""),
                optimizer_defaults=optimizers.DEFAULTS,
            ),
            "zero1": self._zero(_UNDER_ZERO, _left_to("zero2", *_RULES, *_LAYERS), tunings=partitioned),
            "zero2": self._zero(_UNDER_ZERO, tunings=(*partitioned, "round_robin"), loads=("zero1",)),
            "zero3": self._zero(
                _UNDER_ZERO,
                _left_to("zero2", *_RULES, "losses"),
                axes={"shard": -1},
                tunings=("offload+offload_weights", "small_buckets+persistent", *reduced),
            ),
            "pp2": self._pipeline(axes={"pipeline": 2}, tunings=("recompute+dynamic_shape",)),
            "pp4": self._pipeline(as_in_pp2, _left_to("pp2", "clip_norm", "skip_nonfinite"), axes={"pipeline": 4}),
            "dp-pp2": self._pipeline(as_in_pp2, axes=two_stages),
            "zero1-pp2": self._pipeline(as_in_pp2, axes=two_stages, tunings=("float32_accumulation",)),
        }

    def lack_is_lasting(self, feature: str) -> bool:
        return True

    def preload(self) -> None:
        super().preload()
        for name in _LATE_IMPORTS:  # or each rank would import them
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

    def gpus(self) -> int:
        raise Unobservable("The driver runs DeepSpeed on its CPU accelerator only.")

    def variables(self, world: World) -> dict[str, str]:
        return {**job.variables(world), "LOCAL_SIZE": str(world.ranks), "OMP_NUM_THREADS": "1"}

    def join(self, world: World) -> int:
        """DeepSpeed adopts a group that exists, and needs one even for one device."""
        self._single_device = settings.read()
        if not dist.is_initialized():
            job.join(world, launched=self.launched)
        _bare_engine(world).destroy()
        return int(deepspeed.comm.get_world_size())

    def setting(self, world: World, name: str) -> tuple[object, object]:
        """The limit on the gradient's norm is measured. A plain torch loop has none."""
        if name != _CLIPPING:
            return super().setting(world, name)
        applied = _gradient_applied(world)
        return _UNLIMITED, _UNLIMITED if applied >= _LARGE_GRADIENT else round(applied, 3)
