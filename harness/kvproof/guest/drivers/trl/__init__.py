"""The driver for TRL's `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`."""

from __future__ import annotations

import importlib
import os

from kvproof.guest import KVStore, World
from kvproof.guest.drivers.on_torch.driver import LibraryDriver

_LACKS = {
    "store": "its collectives are accelerate's, which the target accelerate checks",
    "trainer": "TRL trains language models only; its loop is Trainer's, which the target transformers checks",
    "stock_classifier": "TRL has no trainer for labelled texts",
}
# Read on import. Without the first two, each new trainer reports its use to the Hub.
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRL_EXPERIMENTAL_SILENCE": "1",  # about `rollout_func`
}


class TrlDriver(LibraryDriver):
    packages = ("torch", "accelerate", "transformers", "datasets", "trl")

    def kvstores(self) -> dict[str, KVStore]:
        from kvproof.guest.drivers.trl.architectures import ARCHITECTURES
        from kvproof.guest.drivers.trl.stock import TrlStock

        models = {name: each.model for name, each in ARCHITECTURES.items()}
        ddp = KVStore(stock=TrlStock, architectures=models, lacks=_LACKS)
        return {"ddp": self.completed(ddp, entry_point="SFTTrainer")}

    def preload(self) -> None:
        super().preload()
        os.environ.update(_VARIABLES)
        importlib.import_module(f"{__name__}.stock")

    def enter(self, world: World) -> int:
        from kvproof.guest.drivers.trl.trainers import make_trainer
        from kvproof.guest.protocol.scenarios import Row, StockScenario

        scenario = StockScenario("causal", [[[Row([0, 1], end=2)]]])
        return int(make_trainer(world, scenario, world.folder).accelerator.num_processes)
