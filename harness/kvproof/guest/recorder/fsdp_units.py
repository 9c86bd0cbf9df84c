"""Finds the weights in the flat parameters of `FullyShardedDataParallel`, and lets it run on the CPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from . import flat
from .backward import log_clipping
from .changes import note_change
from .observer import Observer
from .patching import after_import, by_name, wrap

_PACKAGE = "torch.distributed.fsdp"


def _shard_of(weight: Any, start: int, length: int) -> Tensor:
    """During a pass, the flat parameter itself points to the gathered weights."""
    shard: Tensor = getattr(weight, "_local_shard", weight)
    return shard.detach()[start : start + length]


def _forget_gathered(handle: Any) -> None:
    """The outermost unit keeps its gathered weights from one forward pass to the next."""
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        gathered = getattr(handle.flat_param, name, None)
        if gathered is not None and handle._training_state.name == "IDLE":
            gathered.untyped_storage().resize_(0)


def _add_pieces(handle: Any) -> None:
    weight = handle.flat_param
    group = distributed.get_process_group_ranks(handle.process_group) if handle.uses_sharded_strategy else [0]
    for index, (info, shape, own) in enumerate(zip(weight._param_infos, weight._shapes, weight._shard_param_infos)):
        span = range(own.intra_param_start_idx, own.intra_param_end_idx + 1) if own.in_shard else range(0)
        start = own.offset_in_shard or 0
        if handle._use_orig_params:
            holder, offset, size = weight._params[index], 0, len(span)
        else:
            holder, offset, size = weight, start, weight.numel()
        values = functools.partial(_shard_of, weight, start, len(span))
        piece = flat.Piece(
            shape,
            span,
            group,
            holder,
            holder,
            offset,
            size,
            values,
            functools.partial(_forget_gathered, handle),
            leaf=(weight, start),
        )
        tied = (
            each
            for each in weight._shared_param_infos
            if each.prim_module is info.module and each.prim_param_name == info.param_name
        )
        flat.add(piece, [(each.module, each.param_name) for each in (info, *tied)])


class FsdpUnits:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        after_import(_PACKAGE, self._patch)

    def _patch(self, package: Any) -> None:
        wrap(package, "FullyShardedDataParallel.__init__", self._construct, needed_by=())
        wrap(package, "FullyShardedDataParallel.clip_grad_norm_", self._clip, needed_by=())
        if not self._observer.plan.cards:
            wrap(package, "_init_utils._check_module_states_for_sync_module_states", _on_the_cpu, needed_by=())
            wrap(package, "_flat_param.FlatParamHandle.to_cpu", _already_there, needed_by=())
            wrap(package, "_optim_utils._unflatten_orig_param_states", _copying_states, needed_by=())

    def _construct(self, original: Callable[..., None], unit: Any, *args: Any, **kwargs: Any) -> None:
        call, plan = by_name(functools.partial(original, unit), args, kwargs), self._observer.plan
        is_cpu = str(call.get("device_id")).startswith("cpu")  # FSDP refuses one with an index
        if not plan.cards and (plan.cpu or call.get("device_id") is None or is_cpu):
            if not is_cpu:
                note_change("FSDP's `device_id` was the CPU")
            call["device_id"] = torch.device("cpu")
        if not plan.cards and getattr(call.get("cpu_offload"), "offload_params", False):
            note_change("FSDP's `cpu_offload` was off")
            call["cpu_offload"] = None
        original(unit, **call)
        if unit._handle is not None:
            _add_pieces(unit._handle)

    def _clip(self, original: Callable[..., Any], unit: Any, *args: Any, **kwargs: Any) -> Any:
        log_clipping(
            self._observer, list(flat.parameters(unit)), by_name(original, (unit, *args), kwargs).get("max_norm")
        )
        return original(unit, *args, **kwargs)


def _on_the_cpu(*_: Any) -> None:
    note_change("FSDP's `sync_module_states` was allowed on the CPU")


def _copying_states(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """torch gathers each kind of state into one buffer, and counts on the move to the CPU to copy it from there."""
    call = by_name(original, args, kwargs)
    if call.get("cpu_offload"):
        note_change("FSDP's gathered optimizer state was copied, as a move from a card would copy it")
        call["cpu_offload"] = False
    original(**call)


def _already_there(*_: Any) -> contextlib.AbstractContextManager[None]:
    """On the CPU, torch would free the weights that it means to have copied."""
    note_change("FSDP's `offload_to_cpu` moved nothing")
    return contextlib.nullcontext()
