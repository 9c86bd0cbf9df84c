"""Watches torch's operators: random draws, collectives, and the gradients that autograd computes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kvproof.guest.protocol.events import Collective

from . import source_lines
from .draws import RandomDraws
from .hand_clipping import HandClipping
from .inventory import groups_of_shards
from .joining import of_peers
from .observer import Observer
from .tensors import content_of, dtype_name, tensors_in, unwatched

_MOST_DRAWN_ELEMENTS = 1 << 27


@functools.lru_cache(maxsize=None)
def _kind(operator: Any) -> str:
    name = str(operator)
    if name.startswith(("c10d.", "_c10d_functional.")) and "wait" not in name and "wrap" not in name:
        return "collective"
    fused = any(word in name for word in ("attention", "rnn", "lstm", "gru", "rrelu"))  # their draws stay inside
    return "random" if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and not fused else ""


def _group_of(arguments: Any) -> list[int]:
    """A collective names its group by the object, or a functional one by its last argument."""
    for each in reversed(arguments):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            if isinstance(each, torch.ScriptObject):
                return list(distributed.get_process_group_ranks(distributed.ProcessGroup.unbox(each)))
            if isinstance(each, str):
                name: Any = each
                return list(
                    distributed.get_process_group_ranks(torch._C._distributed_c10d._resolve_process_group(name))
                )
    return []


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer, self._tape = observer, observer.tape
        self._terms = observer.loss_terms
        self._draws = RandomDraws(observer)
        self._collectives = itertools.count(1)
        self._clipping = HandClipping(observer) if observer.plan.role in ("rank", "replay") else None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, observer = _kind(operator), self._observer
        observer.operations += 1
        if kind == "collective":
            self.note_collective(str(operator).split(".")[1].strip("_"), args)
        if kind == "collective" and observer.inside_step:  # before it overwrites what it sends
            observer.inside_step(kind, args, None)
        if self._clipping:
            self._clipping.note(operator, args)
        result = self._draws.run(operator, args, kwargs or {}, draws=kind == "random")
        if observer.inside_step and kind != "collective":
            observer.inside_step(kind, args, result)
        with torch._C.DisableTorchFunction():
            if torch._C._current_graph_task_id() >= 0:  # as under `torch.autograd.grad` too
                self._note_gradient(args, result)
            elif self._tape.listening:
                self._terms.outside_autograd(result)
                self._note_use(args, result)
                if observer.on_gradient_write and self._writes_a_gradient(operator, args):
                    observer.on_gradient_write()
                for follow in observer.after_operator:
                    follow(operator, args, kwargs or {}, result)
        if kind == "random" and isinstance(result, Tensor) and not (observer.model_depth or observer.inside_step):
            observer.window.drawn.add(result.numel())
        if kind == "random" and observer.active and (self._tape.recording or self._tape.replaying):
            name = str(operator).split(".")[1]
            if observer.inside_step:  # the tape is at the next step already, and the generators were aligned instead
                return result
            observer.window.drops_out |= bool(observer.model_depth) or "dropout" in name or name == "bernoulli_"
            layer = observer.layer if observer.model_depth and not self._tape.by_micro else ""
            key = self._tape.key("draw", name, source_lines.site(), torch.is_grad_enabled(), layer)
            own = getattr(result, "_local_tensor", result)
            with self._tape.paused():
                if name == "native_dropout":
                    self._follow(key, name, getattr(result[1], "_local_tensor", result[1]))
                    result[0].copy_(args[0] * result[1] / (1 - args[1]) if args[2] and args[1] < 1 else result[0])
                elif type(own) is Tensor and not own.is_meta:
                    self._follow(key, name, own)
        return result

    def _writes_a_gradient(self, operator: Any, arguments: Any) -> bool:
        in_place = str(operator).partition(".")[2].partition(".")[0].endswith("_") and not _kind(operator)
        return in_place and any(map(self._observer.is_gradient, tensors_in(arguments[:1], depth=2)))

    def _note_gradient(self, arguments: Any, result: Any) -> None:
        observer = self._observer
        if isinstance(result, Tensor) and result.dim():
            observer.window.differentiated = True
            observer.note_precision(result)
            observer.note_card(result)
        if observer.active:
            term = self._terms.follow(arguments, result)
            if term:
                observer.log(term)

    def _note_use(self, arguments: Any, result: Any) -> None:
        """Note which weights the first step computes with, and what the script computes from gradients."""
        observer = self._observer
        if observer.model_depth and not self._tape.window:
            tensors = tensors_in(arguments, depth=2)
            observer.models.note_use(tensors)
            for weight in tensors if torch.is_grad_enabled() else ():  # FSDP gathers its own with no gradient
                if isinstance(weight, torch.nn.Parameter) and hasattr(weight, "placements"):
                    with self._tape.paused(), unwatched():
                        observer.window.computed_over.update(map(tuple, groups_of_shards(weight)))
        if observer.model_depth or not observer.window.gradients or not isinstance(result, Tensor):
            return
        if result.numel() > 1 and any(map(observer.is_gradient, tensors_in(arguments, depth=2))):
            observer.note_gradient(result)

    def note_collective(self, name: str, args: Any) -> None:
        if not self._tape.listening:
            return
        observer, site = self._observer, source_lines.site()
        note = f"{name} number {next(self._collectives)}" + (f", from {site}" if site else "")
        observer.channel.note_collective(note)
        inside = "backward" if observer.in_backward else "forward" if observer.model_depth else ""
        event = Collective(name, site, _group_of(args), inside)
        observer.models.has_summed |= inside == "forward" and "reduce" in name
        for tensor in tensors_in(args, depth=3)[:1]:
            event.shape, event.dtype = list(tensor.shape), dtype_name(tensor)
            event.of_gradients = observer.is_gradient(tensor)
            if "reduce" in name and tensor.numel() > 1 and (observer.in_backward or event.of_gradients):
                observer.note_precision(tensor)
        if name in ("send", "recv") and event.group:
            event.peer = event.group[args[2]]
        if observer.plan.role == "rank" and observer.active and not (self._tape.window or self._tape.micro):
            with self._tape.paused(), unwatched():
                event.content = sum(map(content_of, tensors_in(args, depth=3)[-1:])) if name != "recv" else 0
        observer.log(event)

    def _follow(self, key: Any, name: str, drawn: Tensor) -> None:
        """Record a draw, or overwrite it with the ranks' draws."""
        if drawn.numel() > _MOST_DRAWN_ELEMENTS or drawn.requires_grad:
            return
        if self._tape.recording:
            self._tape.put(key, drawn.bool() if name.startswith("bernoulli") else drawn)
        pieces = [of_peers(each, drawn.shape) for each in self._tape.get_of_peers(key)]
        if not pieces:
            return
        if all(piece.shape == drawn.shape for piece in pieces):  # one draw for the whole batch
            drawn.copy_(pieces[0])
            return
        if name == "randperm":  # each rank permutes its own rows
            pieces = [piece + sum(map(len, pieces[:position])) for position, piece in enumerate(pieces)]
        self._observer.arrangement.fill(drawn, pieces)
