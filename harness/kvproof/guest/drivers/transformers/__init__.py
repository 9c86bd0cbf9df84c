"""The driver for the `Trainer` of Hugging Face's transformers."""

from __future__ import annotations

import importlib
import os

import torch

from kvproof.guest import KVStore, World
from kvproof.guest.drivers.on_torch.driver import LibraryDriver

_LACKS = {
    "store": "its collectives are accelerate's, which the target accelerate checks",
    "set_learning_rate": "Trainer's scheduler always owns the learning rate",
    "step_again": "Trainer owns the loop, and takes no step without a batch",
    "clip_gradient": "Trainer clips by the norm only",
    "sparse": "Trainer takes the norm of every gradient, and torch has none for a sparse one",
}


class TransformersDriver(LibraryDriver):
    packages = ("torch", "accelerate", "transformers")

    def kvstores(self) -> dict[str, KVStore]:
        from kvproof.guest.drivers.transformers.stock import ARCHITECTURES, TransformersStock
        from kvproof.guest.drivers.transformers.trainer import TUNINGS, TransformersTrainer

        ddp = KVStore(
            trainer=TransformersTrainer,
            stock=TransformersStock,
            architectures=ARCHITECTURES,
            lacks=_LACKS,
            conventions={"padding": "batches"},
            tunings=TUNINGS,
        )
        return {"ddp": self.completed(ddp, entry_point="Trainer")}

    def preload(self) -> None:
        super().preload()
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # read on import
        for module in ("stock", "trainer"):
            importlib.import_module(f"{__name__}.{module}")

    def enter(self, world: World) -> int:
        from kvproof.guest.drivers.transformers.arguments import make_trainer

        return int(make_trainer(world, {}, shuffle=True, model=torch.nn.Linear(2, 2)).args.world_size)
