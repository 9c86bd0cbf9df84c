"""What this rank holds of a tensor that may be a `DTensor`, and the meshes that such tensors lie on."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import device_mesh

from kvproof.guest import Layout, Part
from kvproof.guest.drivers.torch.model import to_numpy, to_tensor

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held
    from kvproof.guest.recipes import Array

_offsets: dict[object, list[int]] = {}  # torch takes longer to work them out than to take a step


@functools.lru_cache(maxsize=None)
def mesh(device_type: str, layout: Layout) -> Any:
    """Return a mesh of the layout's longer axes, which lasts as long as the process."""
    axes = tuple(axis for axis in layout.order if layout.length(axis) > 1) or ("shard",)
    return device_mesh.init_device_mesh(device_type, tuple(map(layout.length, axes)), mesh_dim_names=axes)


@functools.lru_cache(maxsize=None)
def hybrid_mesh(device_type: str, layout: Layout) -> Any:
    """Return a mesh of the data and the shard axis, however short."""
    return device_mesh.init_device_mesh(device_type, (layout.data, layout.shard), mesh_dim_names=("data", "shard"))


def mesh_of(tensor: Any) -> Any:
    return getattr(tensor, "device_mesh", None)


def local(tensor: Any) -> Any:
    return tensor if mesh_of(tensor) is None else tensor.to_local()


def whole(tensor: Any) -> Any:
    return tensor if mesh_of(tensor) is None else tensor.full_tensor()


def _offsets_of(tensor: Any) -> list[int]:
    key = (tensor.shape, tensor.device_mesh, tensor.placements)
    if key not in _offsets:
        _offsets[key] = list(tensor.__create_chunk_list__()[0].offsets)
    return _offsets[key]


def held(tensor: Any) -> Held:
    """Gather nothing. Only a sum that torch has left pending is finished, as the optimizer would finish it."""
    if mesh_of(tensor) is None:
        return to_numpy(tensor)
    with torch.no_grad():
        if any(each.is_partial() for each in tensor.placements):
            replicate = torch.distributed.tensor.Replicate()
            tensor = tensor.redistribute(placements=[replicate if p.is_partial() else p for p in tensor.placements])
        return Part(to_numpy(tensor.to_local()), _offsets_of(tensor), tuple(tensor.shape))


def assign(weight: Any, values: Array) -> None:
    with torch.no_grad():
        own = local(weight)
        if mesh_of(weight) is not None:
            values = values[tuple(slice(first, first + size) for first, size in zip(_offsets_of(weight), own.shape))]
        own.copy_(to_tensor(values, "float32"))
