"""The arguments that `Trainer` and `Fabric` have in common. `package` is `lightning.pytorch` or `lightning.fabric`."""

from __future__ import annotations

from typing import Any

import torch

from kvproof.guest import World
from kvproof.guest.drivers.on_torch.driver import is_distributed
from kvproof.guest.drivers.on_torch.trainer import LibraryTrainer
from kvproof.guest.drivers.torch import job

_PRECISIONS = {"float16": "16-true", "bfloat16": "bf16-true", "float32": "32-true", "float64": "64-true"}


def devices(package: Any, world: World, ddp: dict[str, Any]) -> dict[str, Any]:
    return {
        "accelerator": "gpu" if world.gpus else "cpu",
        "devices": world.ranks,
        "strategy": package.strategies.DDPStrategy(**ddp) if is_distributed(world) else "auto",
    }


def precision(package: Any, trainer: LibraryTrainer) -> dict[str, Any]:
    if not trainer.scales_loss:
        return {"precision": _PRECISIONS[trainer.setup.dtype]}
    # `precision="16-mixed"` would turn into bfloat16 on the CPU, with no scaler.
    kind = job.device(trainer.world).type
    return {"plugins": package.plugins.MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind))}
