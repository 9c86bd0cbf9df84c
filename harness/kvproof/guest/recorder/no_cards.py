"""Lets a script written for one GPU a rank run on the CPU."""

from __future__ import annotations

import contextlib
import functools
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed import device_mesh

from . import source_lines
from .changes import note_change
from .patching import by_name, wrap
from .placement import ON_THE_CPU, Placement, constant, replace_class, tell_current_device, tell_script

_MEMORY_QUERIES = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_COMMANDS = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "init", "set_device_index")


class _Stream:
    """Stands in for a stream or an event: on the CPU, all work is done when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time_s = time.perf_counter()

    def record(self, *_: Any) -> None:
        self._time_s = time.perf_counter()

    def record_event(self, *_: Any) -> _Stream:
        return _Stream()

    def elapsed_time(self, later: _Stream) -> float:
        return (later._time_s - self._time_s) * 1000

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


def _stand_in_for_streams() -> None:
    """Libraries get these too. In some releases FSDP uses CUDA's streams, or more than the CPU's offer, on any mesh."""
    for name in ("Stream", "Event"):
        replace_class(torch.cuda, name, _Stream, for_libraries=True)
    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        wrap(module, "current_stream", constant(_Stream()), needed_by=())
    wrap(torch.cuda, "stream", constant(contextlib.nullcontext()))
    for name in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, getattr(_Stream(), name))


def on_the_cpu(rank: Callable[[], int], world: int, *, and_libraries: bool) -> Placement:
    """Return the context in which the script must run. It counts `world` cards."""
    placement = Placement("cpu")
    properties = types.SimpleNamespace(name="CPU", total_memory=1 << 34, major=8, minor=0, multi_processor_count=1)
    answers = {
        **dict.fromkeys(_COMMANDS),
        **dict.fromkeys(_MEMORY_QUERIES, 0),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        "device_count": world,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": "CPU",
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (1 << 34, 1 << 34),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [torch.get_rng_state()] * world,
    }
    for name, value in answers.items():
        tell_script(name, functools.partial(_answer, value), and_libraries=and_libraries)
    tell_current_device(rank, world, and_libraries=and_libraries)
    replace_class(torch.cuda, "device", constant(contextlib.nullcontext()))
    _stand_in_for_streams()
    generator = torch.Generator
    replace_class(torch, "Generator", lambda device="cpu": generator(placement.moved(device)))
    wrap(torch.amp, "GradScaler.__init__", _scaler_on_cpu, needed_by=())
    wrap(torch, "load", _load_to_cpu)
    wrap(torch.Tensor, "record_stream", constant(None))
    wrap(distributed, "is_nccl_available", lambda original: source_lines.called_by_user() or original())
    wrap(device_mesh, "DeviceMesh.__init__", _mesh_on_cpu)
    wrap(torch.nn.SyncBatchNorm, "forward", _synchronised_batch_norm)
    wrap(torch.nn.parallel, "DistributedDataParallel._passing_sync_batchnorm_handle", constant(None), needed_by=())
    return placement


def _answer(value: Any, *_: Any, **__: Any) -> Any:
    note_change(ON_THE_CPU)
    return value


def _load_to_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(**{**by_name(original, args, kwargs), "map_location": "cpu"})


def _scaler_on_cpu(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    """A loss scaler for `cuda` would switch itself off, and hide every mistake in its use."""
    call = by_name(functools.partial(original, scaler), args, kwargs)
    if str(call.get("device", "cuda")).startswith("cuda"):
        call["device"] = "cpu"
        if call.get("enabled", True):
            note_change("its loss scaler for `cuda` ran on the CPU")
    original(scaler, **call)


def _mesh_on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(**{**by_name(original, args, kwargs), "device_type": "cpu"})


def _synchronised_batch_norm(_: Callable[..., Any], layer: Any, rows: Any) -> Any:
    """torch has SyncBatchNorm for GPUs only. This is its definition: batch norm over the rows of all ranks."""
    if not (layer.training and distributed.is_initialized() and distributed.get_world_size(layer.process_group) > 1):
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, rows)
    from torch.distributed.nn.functional import all_reduce

    note_change("SyncBatchNorm was computed by its definition, since torch has it only for GPUs")

    def total(values: Any) -> Any:
        return all_reduce(values, group=layer.process_group or distributed.group.WORLD)

    channels = rows.transpose(0, 1).flatten(1).double()
    count = total(torch.tensor(float(channels.shape[1]), dtype=torch.float64))
    mean = total(channels.sum(1)) / count
    variance = total((channels - mean[:, None]).square().sum(1)) / count
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), weight)
    shape = (1, -1) + (1,) * (rows.dim() - 2)
    normal = ((rows - mean.view(shape)) / (variance.view(shape) + layer.eps).sqrt()).to(rows.dtype)
    return normal * layer.weight.view(shape) + layer.bias.view(shape) if layer.affine else normal
