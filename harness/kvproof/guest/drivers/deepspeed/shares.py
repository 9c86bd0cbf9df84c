"""What one rank holds of each weight, of its gradient and of its optimizer state. Nothing here communicates.

DeepSpeed hands torch's optimizer float32 master weights, which ZeRO packs into flat partitions. A weight's master is a
view of such a tensor, and its gradient and state lie at the same place in that tensor's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from kvproof.guest import Part
from kvproof.guest.drivers.deepspeed.library import deepspeed
from kvproof.guest.drivers.torch.model import to_numpy

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held


@dataclass(frozen=True)
class Share:
    """A run of a flattened weight, from `offset`. ZeRO 3 pads the last ones."""

    values: Any
    offset: int
    shape: tuple[int, ...]

    def part(self, values: Any) -> Part:
        return Part(to_numpy(values).ravel()[: max(0, math.prod(self.shape) - self.offset)], [self.offset], self.shape)


def _partition(weight: Any, values: Any) -> Share:
    return Share(values, dist.get_rank() * weight.ds_tensor.numel(), tuple(weight.ds_shape))


def weight_held(weight: Any) -> Held:
    """Return the values that the model computes with. Gathering them would renew a copy that ZeRO 3 has left stale."""
    if not hasattr(weight, "ds_tensor"):
        return to_numpy(weight)
    return _partition(weight, weight.ds_tensor).part(weight.ds_tensor)


def _master(weight: Any, wrapper: Any) -> Share | None:
    if hasattr(weight, "ds_tensor"):
        return _partition(weight, deepspeed.utils.safe_get_local_fp32_param(weight))
    if hasattr(weight, "_hp_mapping"):  # ZeRO 1 and 2, whose public calls give only gathered arrays
        mapping = weight._hp_mapping
        return mapping and Share(mapping.hp_fragment, mapping.lp_fragment_address.start, tuple(weight.shape))
    for narrow, wide in zip(getattr(wrapper, "fp16_groups", ()), getattr(wrapper, "fp32_groups", ())):
        for each, master in zip(narrow, wide):
            if each is weight:
                return Share(master, 0, tuple(weight.shape))
    return Share(weight, 0, tuple(weight.shape))


class Masters:
    """Finds the trained weights, by name, within the tensors that torch's optimizer is handed."""

    def __init__(self, weights: Mapping[str, Any], wrapper: Any) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._wrapper = wrapper

    def within(self, tensor: Any, beside: Any) -> Iterator[tuple[str, Held]]:
        """Yield the weights that have a share in `tensor`, each with its elements of the like-shaped `beside`."""
        for name, weight in self._weights.items():
            share = _master(weight, self._wrapper)
            if share is None:
                continue
            start = (share.values.data_ptr() - tensor.data_ptr()) // tensor.element_size()
            if share.values is tensor:
                yield name, to_numpy(beside)
            elif 0 <= start < tensor.numel():
                yield name, share.part(beside.flatten()[start : start + share.values.numel()])
