"""Says where a rank's tensor lies in the whole one, and sketches it by global index. Nothing here calls a collective.

A DTensor says so itself. Another kind of sharding adds a function to `finders`, which is given a weight and returns
its `Shard`, or None. The weight's gradient and optimizer state are then taken to lie where it does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.shards import Shard, ShardSeen, runs_of, tagged

from .tensors import (
    GRADIENT_WIDTH,
    STATE_WIDTH,
    finite,
    folded,
    folded_at,
    local,
    raw,
    sums_and_signs,
    unwatched,
    whole,
)

_BLOCK = 1 << 20  # elements that are indexed at a time

finders: list[Callable[[Tensor], Shard | None]] = []
_numbers: dict[Shard, int] = {}
_listeners: list[Callable[[ShardSeen], None]] = []


def report_to(listener: Callable[[ShardSeen], None]) -> None:
    _listeners[:] = [listener]
    _numbers.clear()


def indices(shard: Shard) -> list[Tensor]:
    spans = (shard.spans(dimension) or [range(0)] for dimension in range(len(shard.shape)))
    return [torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in each]) for each in spans]


def _chunk(kept: list[int], parts: int, own: int) -> list[int]:
    size = -(-len(kept) // parts)
    return kept[own * size : (own + 1) * size]


@functools.lru_cache(maxsize=None)
def _on_mesh(
    shape: tuple[int, ...], axes: tuple[tuple[Any, int, int], ...], within: Shard | None
) -> tuple[Shard, float] | None:
    """`axes` has each placement with its axis's length, and this rank's index on it. Return too what to multiply by."""
    kept = [each.tolist() for each in indices(within)] if within else [list(range(size)) for size in shape]
    summand, summands, scale = 0, 1, 1.0
    strided = [axis for axis in axes if hasattr(axis[0], "split_factor")]
    cut: set[int] = set()
    # A strided shard is cut from what the later axes leave, as FSDP's is from a tensor-parallel one.
    for placement, length, own in (*(axis for axis in axes if axis not in strided), *strided[::-1]):
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                return None
            summand, summands = summand * length + own, summands * length
            scale /= length if placement.reduce_op == "avg" else 1
        elif hasattr(placement, "dim"):
            folds = 1 if placement.dim in cut else int(getattr(placement, "split_factor", 1))
            parts = (_chunk(_chunk(kept[placement.dim], folds, fold), length, own) for fold in range(folds))
            kept[placement.dim] = [index for part in parts for index in part]
            cut.add(placement.dim)
        elif not placement.is_replicate():
            return None
    return Shard(within.shape if within else shape, list(map(runs_of, kept)), summand, summands), scale


def _sizes(shard: Shard) -> tuple[int, ...]:
    return tuple(sum(map(len, shard.spans(dimension))) for dimension in range(len(shard.shape)))


def found_for(weight: Tensor) -> Shard | None:
    return next(filter(None, (find(weight) for find in finders)), None)


def part_of(tensor: Any, weight: Tensor | None = None) -> tuple[Tensor, Shard | None]:
    """Return what this rank holds of a weight, or of a tensor that belongs to one, with its place if it is not all."""
    weight = tensor if weight is None else weight
    within = found_for(weight) if tensor.shape == weight.shape else None
    if not hasattr(tensor, "placements"):
        return (whole(tensor).reshape(_sizes(within)) if within else tensor.detach()), within
    mesh, own = tensor.device_mesh, local(tensor)
    own = own.wait() if hasattr(own, "wait") else own
    if mesh.get_coordinate() is None:
        return own.new_empty(0), Shard([within.elements if within else tensor.numel()], [[]])
    axes = [(each, mesh.size(axis), mesh.get_coordinate()[axis]) for axis, each in enumerate(tensor.placements)]
    axes = [axis for axis in axes if axis[1] > 1 and not axis[0].is_replicate()]
    if not axes:
        return own, within
    found = _on_mesh(tuple(tensor.shape), tuple(axes), within)
    if found is None or (_sizes(found[0]) != own.shape and (own.numel() or 0 not in _sizes(found[0]))):
        return whole(tensor), within  # only torch knows how to read this one, and that is a collective after all
    return (own if found[1] == 1 else own * found[1]).reshape(_sizes(found[0])), found[0]


def is_split(weight: Tensor) -> bool:
    return hasattr(weight, "placements") or found_for(weight) is not None


def elements(weight: Tensor) -> int:
    """Count the elements of the whole."""
    found = found_for(weight)
    return found.elements if found else weight.numel()


def _unpadded(part: Tensor, shard: Shard) -> tuple[Tensor, list[Tensor]]:
    kept = indices(shard)
    for dimension, size in enumerate(shard.shape):
        real = kept[dimension] < size
        if not real.all():
            part, kept[dimension] = part.index_select(dimension, real.nonzero()[:, 0]), kept[dimension][real]
    return part, kept


def _flat(kept: list[Tensor], shape: list[int]) -> Tensor:
    flat = torch.zeros((), dtype=torch.int64, device="cpu")
    for index, size in zip(kept, shape):
        flat = flat.unsqueeze(-1) * size + index
    return flat.reshape(-1)


def _folded(part: Tensor, shard: Shard, width: int) -> Tensor:
    """Return this shard's share of the whole tensor's sketch."""
    (part, kept), shape = _unpadded(part.cpu(), shard), list(shard.shape)
    if part.is_complex():
        part, kept, shape = torch.view_as_real(part), [*kept, torch.arange(2, device="cpu")], [*shape, 2]
    if not shape:
        part, kept, shape = part.reshape(1), [torch.arange(1, device="cpu")], [1]
    width = max(1, min(width, torch.Size(shape).numel()))
    sums = torch.zeros(width, dtype=torch.float64, device="cpu")
    rows = max(1, _BLOCK * len(part) // max(1, part.numel()))
    for block, first in zip(part.split(rows), kept[0].split(rows)):
        sums += folded_at(block.reshape(-1), _flat([first, *kept[1:]], shape), width)
    return sums


def sketch(tensor: Tensor, weight: Tensor | None = None, *, scale: float = 1.0, of_state: bool = False) -> bytes:
    """Sketch a tensor, as `folded` or `state_sketch` would. A shard's is tagged, and the judges add those up."""
    part, shard = part_of(tensor, weight)
    part, width = (finite(whole(part)), STATE_WIDTH) if of_state else (part, GRADIENT_WIDTH)
    if shard is None:
        return raw(folded(part, width=width) * scale)
    return _tagged(_folded(part, shard, width) * scale, shard)


def _tagged(sums: Tensor, shard: Shard) -> bytes:
    if shard not in _numbers:
        _numbers[shard] = len(_numbers)
        for listener in _listeners:
            listener(ShardSeen(_numbers[shard], shard))
    return tagged(raw(sums), _numbers[shard])


def gradient_squares(weights: dict[str, Tensor]) -> dict[str, bytes]:
    """Return each gradient's squared norm, as a sketch of one number. Those of a `Partial` one would not add up."""
    found = {}
    with unwatched():
        for name, weight in weights.items():
            if weight.grad is not None and weight.grad.layout == torch.strided:
                part, shard = part_of(weight.grad, weight)
                square = torch.linalg.vector_norm(part).double().square().reshape(1).cpu()
                if shard is None or shard.summands == 1:
                    found[name] = _tagged(square, shard) if shard else raw(square)
    return found


def direction(weight: Tensor, signs: Tensor) -> Tensor:
    """Return this rank's part of a tensor whose product with a gradient is that of `signs` with its sketch."""
    part, shard = part_of(weight)
    places = _flat(indices(shard), list(shard.shape)) if shard else torch.arange(part.numel(), device="cpu")
    sums, own = sums_and_signs(places, max(1, min(GRADIENT_WIDTH, elements(weight))))
    return own * signs[sums]


def gradient_sketches(weights: dict[str, Tensor], *, scale: float = 1.0) -> dict[str, bytes]:
    with unwatched():
        return {name: sketch(each.grad, each, scale=scale) for name, each in weights.items() if each.grad is not None}


def fits(given: Tensor, shard: Shard | None, tensor: Tensor) -> bool:
    """Say whether what a rank has handed over is this tensor, or a shard of it."""
    if shard is None:
        return bool(given.shape == tensor.shape)
    return shard.elements == elements(tensor) and (len(shard.shape) == 1 or tuple(shard.shape) == tensor.shape)


def _grid(kept: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(index.view(-1, *[1] * (len(kept) - 1 - dimension)) for dimension, index in enumerate(kept))


def write(target: Tensor, given: Tensor, shard: Shard | None, weight: Tensor, *, add: bool = False) -> None:
    """Put a whole tensor, or a shard of one, into what this process holds of a weight or of its gradient."""
    (part, own), held = part_of(target, weight), local(target).data
    if own and own.summand:  # the first rank gets it all
        given = torch.zeros_like(given)
    if shard is None and own is None:
        source = given.to(held.device, held.dtype)
    elif shard == own:
        source = given.to(held.device, held.dtype).view(held.shape)
    elif own is None and shard and held.is_contiguous() and shard.shape:
        given, kept = _unpadded(given, shard)
        at = tuple(index.to(held.device) for index in _grid(kept))
        held.view(tuple(shard.shape)).index_put_(at, given.to(held.device, held.dtype), accumulate=add)
        return
    else:
        source = _through_the_whole(torch.zeros_like(part) if add else part, own, given, shard)
        source = source.to(held.device).reshape(held.shape)
    if add:
        held.add_(source)
    elif not torch.equal(held, source):  # an expanded buffer cannot be written
        held.copy_(source)


def _through_the_whole(part: Tensor, own: Shard | None, given: Tensor, shard: Shard | None) -> Tensor:
    """Return `part`, with `given` in those places that both have."""

    def places(tensor: Tensor, of: Shard | None) -> Tensor:
        if of is None:
            return torch.arange(tensor.numel(), device="cpu")
        return _flat(indices(of), list(of.shape)).clamp(max=of.elements)

    size = own.elements if own else part.numel()
    everything = torch.zeros(size + 1, dtype=part.dtype, device="cpu")  # the last element takes the padding
    everything[places(part, own)] = part.cpu().reshape(-1)
    everything[places(given, shard)] = given.to(part.dtype).reshape(-1)
    return everything[places(part, own)]
