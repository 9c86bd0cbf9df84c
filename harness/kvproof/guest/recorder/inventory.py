"""Lists what a process holds as it starts to train, from which kvproof finds how the ranks split the model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from kvproof.guest.protocol.shards import Holding, Holdings

from . import flat, shards
from .observer import Observer
from .tensors import hashes, raw, total_of

_MOST_ELEMENTS, _MOST_IN_ALL = 1 << 22, 1 << 24  # that are read
_MOST_SLICES = 1 << 17


def groups_of_shards(tensor: Any) -> list[list[int]]:
    """Return this rank's group along each axis of a DTensor's mesh on which the ranks hold different parts."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None or mesh.get_coordinate() is None:
        return []
    groups = []
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim") and mesh.size(axis) > 1:
            at = [slice(None) if each == axis else own for each, own in enumerate(mesh.get_coordinate())]
            groups.append(mesh.mesh[tuple(at)].tolist())
    return groups


class Inventory:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._models = observer, observer.models
        self._found: list[tuple[Holding, Tensor, Module | None]] = []
        self._elements = self._slices = 0
        if observer.plan.role in ("baseline", "rank") and not observer.plan.split.computes_apart:
            observer.before_step.append(self._read)
            observer.before_update.append(self._report)

    def _read(self) -> None:
        """The values are read before the first forward pass, which may change them."""
        if self._observer.tape.window or self._found:
            return
        firsts: dict[int, Holding] = {}
        for name, tensor, top in self._models.listed():
            if id(tensor) not in firsts:
                firsts[id(tensor)] = Holding(name, list(tensor.shape), known_as=name)
                if tensor.layout == torch.strided:
                    self._describe(firsts[id(tensor)], tensor)
            self._found.append((replace(firsts[id(tensor)], name=name, in_model=top is not None), tensor, top))

    def _describe(self, holding: Holding, tensor: Any) -> None:
        part, holding.shard = shards.part_of(tensor)
        if hasattr(tensor, "placements"):
            holding.mesh, holding.sharded_over = tensor.device_mesh.mesh.flatten().tolist(), groups_of_shards(tensor)
        piece = flat.piece_of(tensor)
        if piece and piece.shard:
            holding.shape, holding.mesh, holding.sharded_over = list(piece.shape), piece.group, [piece.group]
        if part.numel() > min(_MOST_ELEMENTS, _MOST_IN_ALL - self._elements) or part.is_quantized:
            return
        self._elements += part.numel()
        hashed = hashes(part)
        holding.content, holding.constant = total_of(hashed), bool((hashed.flatten() == hashed.flatten()[:1]).all())
        if not holding.constant and self._slices + sum(part.shape) <= _MOST_SLICES:
            self._slices += sum(part.shape)
            holding.slices = [raw(hashed.movedim(at, 0).reshape(size, -1).sum(1)) for at, size in enumerate(part.shape)]

    def _report(self, _: object) -> None:
        if self._observer.tape.window:
            return
        self._read()
        optimized = set(map(id, self._models.trained().values()))
        tops = {id(top): top for _, _, top in self._found if top is not None}
        called = {key for key, top in tops.items() if self._models.was_called(top)}
        in_called = {id(tensor) for _, tensor, top in self._found if id(top) in called}
        event = Holdings([], [list(group) for group in sorted(self._observer.window.computed_over)])
        firsts: dict[int, str] = {}
        for holding, tensor, top in self._found:
            is_weight = isinstance(tensor, torch.nn.Parameter) or id(tensor) in optimized
            holding.kind = "buffer" if not is_weight else "trained" if tensor.requires_grad else "frozen"
            holding.optimized, holding.has_gradient = id(tensor) in optimized, is_weight and tensor.grad is not None
            holding.used = holding.has_gradient or self._models.is_used(tensor)
            holding.after_sum = self._models.comes_after_a_sum(tensor)
            # What is left of the model from which a stage was cut may share some of the stage's weights.
            if id(top) in called or (id(tensor) not in in_called and (holding.optimized or holding.used)):
                holding.alias_of = firsts.get(id(tensor), "")
                firsts.setdefault(id(tensor), holding.name)
                event.tensors.append(holding)
        self._observer.channel.send(event)
        self._found = []
