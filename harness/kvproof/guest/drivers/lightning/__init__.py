"""The driver for Lightning: `ddp` is its `Trainer`, and `fabric` is `Fabric` in a loop of the user's."""

from __future__ import annotations

import logging

import torch

from kvproof.guest import KVStore, World
from kvproof.guest.drivers.lightning import fabric, trainer
from kvproof.guest.drivers.on_torch.driver import LibraryDriver

_CONVENTIONS = {"padding": "replicas", "drop_last": "padded", "metrics": "padded", "schedule_on_skip": "advanced"}


class LightningDriver(LibraryDriver):
    packages = ("torch", "lightning")

    def kvstores(self) -> dict[str, KVStore]:
        with_trainer = KVStore(
            store=trainer.StrategyStore,
            trainer=trainer.LightningTrainer,
            lacks={"step_again": "Trainer owns the loop, and takes no step without a batch"},
            conventions=_CONVENTIONS,
            tunings=trainer.TUNINGS,
        )
        with_fabric = KVStore(
            store=fabric.FabricStore,
            trainer=fabric.FabricTrainer,
            lacks={"fit_from": "Fabric leaves the position in the data to the user's loop"},
            conventions=_CONVENTIONS,
            tunings=fabric.TUNINGS,
        )
        return {
            "ddp": self.completed(with_trainer, entry_point="Trainer"),
            "fabric": self.completed(with_fabric, entry_point="Fabric"),
        }

    def preload(self) -> None:
        super().preload()
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)

    def enter(self, world: World) -> int:
        if world.kvstore == "ddp":
            return trainer.fit_nothing(world)
        launched = fabric.make_fabric(world, {})
        launched.setup(torch.nn.Linear(2, 2))
        return int(launched.world_size)
