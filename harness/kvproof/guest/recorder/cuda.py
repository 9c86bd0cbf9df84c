"""Lets a script written for one GPU a rank run on the CPU, or with all ranks on the first GPU."""

from __future__ import annotations

import contextlib
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed import device_mesh
from torch.overrides import TorchFunctionMode

from . import sites
from .patching import by_name, wrap

_MEMORY_QUERIES = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_COMMANDS = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "init", "set_device_index")


class Placement(TorchFunctionMode):
    """Sends whatever is bound for a CUDA device to `device`."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)

    def moved(self, place: Any) -> Any:
        is_cuda = isinstance(place, (str, torch.device)) and str(place).startswith("cuda")
        return self.device if is_cuda or type(place) is int else place

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "cuda":
            return args[0].to(self.device)
        if name == "pin_memory" and self.device.type == "cpu":
            return args[0]
        if function is torch.device and args and type(args[0]) is int:
            return self.device
        if name in ("to", "_parse_to"):
            position = int(name == "to")
            args = (*args[:position], *map(self.moved, args[position : position + 1]), *args[position + 1 :])
        if "device" in kwargs:
            kwargs["device"] = self.moved(kwargs["device"])
        if "pin_memory" in kwargs and self.device.type == "cpu":
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


class _Stream:
    """Stands in for a stream or an event: on the CPU, all work is done when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time_s = time.perf_counter()

    def record(self, *_: Any) -> None:
        self._time_s = time.perf_counter()

    def elapsed_time(self, later: _Stream) -> float:
        return (later._time_s - self._time_s) * 1000

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


def _tell_script(name: str, answer: Callable[..., Any]) -> None:
    """Answer the script's own calls of a CUDA function. Libraries still get the truth."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (answer if sites.called_by_user() else original)(*args, **kwargs)

    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        wrap(module, name, around, needed_by=())


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _pretend_to_have_gpus(placement: Placement, rank: int) -> None:
    properties = types.SimpleNamespace(name="CPU", total_memory=1 << 34, major=8, minor=0, multi_processor_count=1)
    answers = {
        **dict.fromkeys(_COMMANDS),
        **dict.fromkeys(_MEMORY_QUERIES, 0),
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index"), rank),
        **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
        "current_accelerator": torch.device("cuda"),
        "current_stream": _Stream(),
        "get_device_name": "CPU",
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (1 << 34, 1 << 34),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
    }
    for name, value in answers.items():
        if isinstance(getattr(torch.cuda, name, None), type):
            _replace_class(torch.cuda, name, _constant(value))
        else:
            _tell_script(name, _constant(value))
    for name in ("Stream", "Event"):
        _replace_class(torch.cuda, name, _Stream)
    generator = torch.Generator
    _replace_class(torch, "Generator", lambda device="cpu": generator(placement.moved(device)))
    wrap(torch.Tensor, "record_stream", _constant(None))
    wrap(distributed, "is_nccl_available", lambda original: sites.called_by_user() or original())
    wrap(device_mesh, "init_device_mesh", _mesh_on_cpu, distributed)
    wrap(torch.nn.SyncBatchNorm, "forward", _synchronised_batch_norm)
    wrap(torch.nn.parallel, "DistributedDataParallel._passing_sync_batchnorm_handle", _constant(None), needed_by=())


def _replace_class(owner: Any, name: str, make: Callable[..., Any]) -> None:
    """Give the script `make(...)` where it builds this class. For everything else the name still acts as the class."""
    original = getattr(owner, name)

    class Redirecting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (make if sites.called_by_user() else original)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    stand_in = Redirecting(name, (original,), {})
    setattr(owner, name, stand_in)


def _mesh_on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(**{**by_name(original, args, kwargs), "device_type": "cpu"})


def _synchronised_batch_norm(_: Callable[..., Any], layer: Any, rows: Any) -> Any:
    """torch has SyncBatchNorm for GPUs only. This is its definition: batch norm over the rows of all ranks."""
    if not (layer.training and distributed.is_initialized() and distributed.get_world_size(layer.process_group) > 1):
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, rows)
    from torch.distributed.nn.functional import all_reduce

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


def place(*, cpu: bool, rank: int, world: int) -> Any:
    """Return the context in which the script must run."""
    if not cpu and not torch.cuda.is_available():
        return contextlib.nullcontext()
    placement = Placement("cpu" if cpu else "cuda:0")
    _tell_script("device_count", _constant(world))
    wrap(torch, "load", lambda original, *args, **kwargs: _load(placement, original, args, kwargs))
    wrap(torch, "set_default_device", lambda original, device: original(placement.moved(device)))
    if cpu:
        _pretend_to_have_gpus(placement, rank)
    else:
        wrap(torch.cuda, "set_device", lambda original, _: original(0))
        wrap(torch.cuda, "synchronize", lambda original, *_, **__: original())
    return placement


def _load(placement: Placement, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    call = by_name(original, args, kwargs)
    wanted = call.get("map_location")
    if placement.device.type == "cpu" or isinstance(wanted, dict):
        return original(**{**call, "map_location": placement.device})
    return original(**{**call, "map_location": placement.moved(wanted)})
