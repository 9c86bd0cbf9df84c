"""Computes FlexAttention with plain operators.

torch has its compiler find the tensors that a `score_mod` captures. With compiling off, they would get no gradient.
"""

from __future__ import annotations

import sys
from typing import Any

from .changes import note_change
from .patching import after_import, wrap
from .tape import Tape


def unfuse(tape: Tape, *, any_device: bool) -> None:
    def attend(_: Any, *args: Any, **kwargs: Any) -> Any:
        note_change("FlexAttention was not fused")
        with tape.paused():  # the tensors inside are batched over all positions, and are not the script's data
            return sys.modules["torch._higher_order_ops.flex_attention"].sdpa_dense(*args, **kwargs)

    def patch(module: Any) -> None:
        wrap(module, "flex_attention_hop", attend)
        if any_device:  # torch has the fused backward pass only for cards
            wrap(module, "_validate_device", lambda *_: None, needed_by=())

    after_import("torch.nn.attention.flex_attention", patch)
