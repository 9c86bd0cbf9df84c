"""Loss scaling on simulated devices, for the libraries that stand on accelerate."""

from __future__ import annotations

from typing import Any

import torch


def lend_scaler(accelerator: Any) -> None:
    """Give an fp16 accelerator on the CPU the gradient scaler that it would have built on a GPU.

    All that follows is accelerate's own: scaling, unscaling before a clip, skipping, and holding the schedule.
    """
    if accelerator.scaler is None:
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.native_amp = True
