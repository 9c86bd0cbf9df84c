"""Keeps DeepSpeed from compiling its usual operators, which takes minutes, and would be discarded after each run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .changes import note_change
from .patching import after_import, wrap


def _adam(
    tensors: Any, step: int, rate: float, betas: Any, eps: float, decay: float, decoupled: bool, corrects: bool
) -> None:
    weight, gradient, mean, square = tensors
    with torch.no_grad():
        gradient = gradient.float() if decoupled else gradient.float() + decay * weight
        mean.mul_(betas[0]).add_(gradient, alpha=1 - betas[0])
        square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
        first, second = (1 - beta**step if corrects else 1.0 for beta in betas)
        move: Tensor = mean / first / ((square / second).sqrt() + eps)
        weight.sub_(move + decay * weight if decoupled else move, alpha=rate)


class _Adam:
    """Has the functions of `fused_adam` and `cpu_adam` that a step calls."""

    def __init__(self) -> None:
        self._decoupled: dict[int, bool] = {}

    def multi_tensor_adam(self, _: int, __: Tensor, lists: Any, rate: float, *settings: Any) -> None:
        *betas, eps, step, decoupled, corrects, decay = settings
        for gradient, weight, *moments in zip(*lists):
            _adam((weight, gradient, *moments), step, rate, betas, eps, decay, decoupled, corrects)

    def create_adam(self, number: int, *settings: Any) -> None:
        self._decoupled[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._decoupled.pop(number, None)

    def adam_update(self, number: int, step: int, rate: float, *rest: Any) -> None:
        *betas, eps, decay, corrects = rest[:5]
        _adam(rest[5:], step, rate, betas, eps, decay, self._decoupled[number], corrects)

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


def _build(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.name not in ("fused_adam", "cpu_adam"):
        return original(builder, *args, **kwargs)
    note_change("DeepSpeed's Adam was computed by its definition, and not compiled")
    return _Adam()


def _no_shared_memory(_: Callable[[], Any]) -> None:
    note_change("DeepSpeed's shared-memory operator was off, so its collectives went through torch")


def _allow_narrow(original: Callable[[Any], bool], accelerator: Any) -> bool:
    """DeepSpeed asks for the processor's own instructions, and torch can do without them."""
    if not original(accelerator):
        note_change("DeepSpeed was told that the CPU has 16-bit arithmetic")
    return True


def _patch_cpu(module: Any) -> None:
    wrap(module, "CPU_Accelerator.is_fp16_supported", _allow_narrow, needed_by=())


def replace(package: Any) -> None:
    after_import("deepspeed.accelerator.cpu_accelerator", _patch_cpu)
    after_import("deepspeed.comm.torch", lambda module: wrap(module, "build_shm_op", _no_shared_memory, needed_by=()))
    for builder in ("OpBuilder", "CUDAOpBuilder"):
        if "jit_load" in vars(getattr(package.ops.op_builder.builder, builder)):
            wrap(package.ops.op_builder.builder, f"{builder}.jit_load", _build)
