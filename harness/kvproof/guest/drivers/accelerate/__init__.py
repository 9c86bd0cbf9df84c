"""The driver for Hugging Face's accelerate. Its kvstore types differ in how the batches reach the ranks."""

from __future__ import annotations

from typing import Any

import accelerate
import torch

from kvproof.guest import KVStore, World
from kvproof.guest.drivers.accelerate import loaders
from kvproof.guest.drivers.accelerate.trainer import TUNINGS, AccelerateTrainer, make_accelerator
from kvproof.guest.drivers.on_torch.driver import LibraryDriver
from kvproof.guest.drivers.on_torch.store import LibraryStore

_LOADER_FEATURES = ("adam", "factor_schedule")


class AccelerateStore(LibraryStore):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._accelerator = make_accelerator(world)

    def reduced(self, tensor: Any, reduction: str) -> Any:
        return self._accelerator.reduce(tensor, reduction)

    def from_first(self, tensor: Any) -> Any:
        return accelerate.utils.broadcast(tensor)

    def barrier(self) -> None:
        self._accelerator.wait_for_everyone()


def _with_loader(ddp: KVStore, trainer: type[AccelerateTrainer], **conventions: str) -> KVStore:
    """Return a type that has only those cells in which the loader can matter."""
    others = ("store", "save", "set_learning_rate", "set_weights", "step_again", "common_start", *ddp.features)
    lacks = dict.fromkeys(others, "the loader has no part in it; see the kvstore ddp")
    return KVStore(
        trainer=trainer,
        features=_LOADER_FEATURES,
        lacks={**ddp.lacks, **{each: lacks[each] for each in lacks if each not in _LOADER_FEATURES}},
        conventions={**ddp.conventions, **conventions},
        process_per_device=True,
        own_gpus=True,
    )


class AccelerateDriver(LibraryDriver):
    packages = ("torch", "accelerate")

    def kvstores(self) -> dict[str, KVStore]:
        ddp = KVStore(
            store=AccelerateStore,
            trainer=AccelerateTrainer,
            lacks={"run_out": "`join_uneven_inputs` is torch's Join on GPUs, and does nothing on the CPU"},
            conventions={"schedule_unit": "replica", "padding": "batches"},
            tunings=TUNINGS,
        )
        ddp = self.completed(ddp, entry_point="Accelerator")
        return {
            "ddp": ddp,
            "split": _with_loader(ddp, loaders.Split, schedule_unit="update"),
            "dispatch": _with_loader(ddp, loaders.Dispatch, padding="replicas"),
            "stream": _with_loader(ddp, loaders.Stream),
        }

    def enter(self, world: World) -> int:
        accelerator = make_accelerator(world)
        accelerator.prepare(torch.nn.Linear(2, 2))
        return int(accelerator.num_processes)
