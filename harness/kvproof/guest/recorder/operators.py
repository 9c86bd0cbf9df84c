"""Watches torch's operators: random draws, collectives, and the precision in which gradients are computed."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import source_lines
from .joining import fill
from .observer import Observer
from .tensors import tensors_in

_MOST_DRAWN_ELEMENTS = 1 << 27
_MOST_METRICS = 32
_LOW_PRECISION = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


@functools.lru_cache(maxsize=None)
def _kind(operator: Any) -> str:
    name = str(operator)
    if name.startswith(("c10d.", "_c10d_functional.")) and "wait" not in name and "wrap" not in name:
        return "collective"
    fused = any(word in name for word in ("attention", "rnn", "lstm", "gru", "rrelu"))  # their draws stay inside
    return "random" if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and not fused else ""


def _differentiating() -> bool:
    """Say whether autograd is running, as it also is under `torch.autograd.grad`."""
    return bool(torch._C._current_graph_task_id() >= 0)


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._tape = observer, observer.tape
        self._collectives = itertools.count(1)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, observer = _kind(operator), self._observer
        observer.operations += 1
        if kind == "collective" and self._tape.listening:
            self._note_collective(str(operator).split(".")[1].strip("_"), args)
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and (observer.in_backward or _differentiating()) and result.dim():
            observer.differentiated = True
            self._note_precision(result)
            observer.note_card(result)
        if kind == "random" and observer.active and (self._tape.recording or self._tape.replaying):
            name = str(operator).split(".")[1]
            key = self._tape.key("draw", name, source_lines.site(), torch.is_grad_enabled())
            with self._tape.paused():
                if name == "native_dropout":
                    self._follow(key, name, result[1])
                    result[0].copy_(args[0] * result[1] / (1 - args[1]) if args[2] and args[1] < 1 else result[0])
                elif type(result) is torch.Tensor and not result.is_meta:
                    self._follow(key, name, result)
        return result

    def _note_precision(self, tensor: Any) -> None:
        name, precision = _LOW_PRECISION.get(tensor.dtype), self._observer.seen.precision
        if name and name not in precision:
            precision.append(name)

    def _note_collective(self, name: str, args: Any) -> None:
        observer, site = self._observer, source_lines.site()
        note = f"{name} number {next(self._collectives)}" + (f", from {site}" if site else "")
        observer.channel.note_collective(note)
        carried = [tensor for tensor in tensors_in(args, depth=3) if tensor.is_floating_point() and tensor.numel() > 1]
        if any(tensor.dim() > 1 for tensor in carried):  # FSDP's weights and batch statistics travel flat
            passes_on = name in ("send", "recv") and not self._tape.micro
            observer.seen.exchanges_activations |= passes_on or (observer.model_depth > 0 and name != "broadcast")
        if carried and "reduce" in name:
            if observer.in_backward or self._is_gradient(carried[0]):
                self._note_precision(carried[0])
                observer.seen.sites["reduction" if observer.in_backward else "manual reduction"] = site
        elif carried and "gather" in name and not observer.model_depth and not observer.in_backward:
            observer.seen.sites["gather"] = site

    def _is_gradient(self, tensor: Any) -> bool:
        """Tell a gradient, or a buffer of several, from a metric."""
        gradients = [each.grad for each in self._observer.models.trained().values() if each.grad is not None]
        return any(tensor.shape == each.shape for each in gradients) or tensor.numel() > _MOST_METRICS

    def _follow(self, key: Any, name: str, drawn: Any) -> None:
        """Record a draw, or overwrite it with the ranks' draws."""
        if drawn.numel() > _MOST_DRAWN_ELEMENTS or drawn.requires_grad:
            return
        if self._tape.recording:
            self._tape.put(key, drawn.bool() if name.startswith("bernoulli") else drawn)
        pieces = self._tape.get(key)
        if not pieces:
            return
        if all(piece.shape == drawn.shape for piece in pieces):  # one draw for the whole batch
            drawn.copy_(pieces[0])
            return
        if name == "randperm":  # each rank permutes its own rows
            pieces = [piece + sum(map(len, pieces[:position])) for position, piece in enumerate(pieces)]
        fill(drawn, pieces)
