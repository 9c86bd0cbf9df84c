"""Finds what the script keeps besides its trained weights, names it alike on every rank, and sketches it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from kvproof.guest.protocol.state import StatePiece

from . import flat, holdings, reachable, traced_numbers
from .flow import share_of_storage
from .reachable import Found
from .tensors import dtype_name, folded, raw
from .weights import Models, unwrapped

_WIDTH = 16
_MOST_UNREGISTERED = 512
# The elements that are sketched, by kind. Of a larger tensor they are spread evenly.
_SKETCHED = {"weight": 1 << 12, "shadow": 1 << 12, "buffer": 1 << 20, "attribute": 1 << 20, "variable": 1 << 16}
_UNORDERED_SHARE = 16  # times as many are summed


class Piece(NamedTuple):
    kind: str
    value: Any
    found: Found | None = None  # unless it is registered


def _keeps_local_statistics(module: Module) -> bool:
    """torch's normalisation layers and its observers for quantisation are local by design."""
    quantises = any(kind.__module__.startswith("torch.ao.quantization") for kind in type(module).__mro__)
    return quantises or isinstance(module, torch.nn.modules.batchnorm._NormBase)


def _is_whole(value: object) -> bool:
    tensor: Any = value
    plain = type(value) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def _is_kept(found: Found) -> bool:
    """Leave out activations, slices of the data, and what a library's own objects count."""
    value, owner = found.value, found.owner
    kind: Any = type(owner)
    scripts = owner is None or issubclass(kind, Module) or reachable.is_users_class(kind)
    if traced_numbers.is_number(value):
        size = getattr(value, "size", 1)
        return size > 0 and (scripts or size > 1)
    return scripts and _is_whole(value) and value.grad_fn is None and share_of_storage(value) >= 0.5


class Finder:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._buffers: dict[str, tuple[dict[str, Any], str]] = {}  # where each is registered
        self._ways: set[str] = set()  # the paths that led to a piece, at the last full search

    def _modules(self, trained: set[int]) -> Iterator[tuple[str, Module]]:
        """A model that is not trained is named by the line that made it, since some ranks may lack another."""
        labels: collections.Counter[str] = collections.Counter()
        for top in self._models.outermost():
            label = type(top).__name__.replace("FSDP", "")
            if trained.isdisjoint(map(id, flat.parameters(top))):
                label += f"({self._models.made_at.get(id(top), '')})"
            labels[label] += 1
            yield from unwrapped(top, f"{label}#{labels[label]}." if labels[label] > 1 else f"{label}.")

    def buffers_among(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Name those that are pieces. The script may have assigned them anew since the last search."""
        ids = set(map(id, tensors))
        return {name: holder[key] for name, (holder, key) in self._buffers.items() if id(holder.get(key)) in ids}

    def find(self, *, anew: bool) -> dict[str, Piece]:
        """Unless `anew`, look only where pieces have been."""
        trained = [each for each in self._models.trained().values() if id(each) in self._models.learning]
        modules = list(self._modules(set(map(id, trained))))
        taken = {holdings.memory_of(each) for weight in trained for each in (weight, weight.grad) if each is not None}
        pieces: dict[str, Piece] = {}
        self._buffers = {}

        def add(name: str, piece: Piece) -> None:
            memory = holdings.memory_of(piece.value) if isinstance(piece.value, Tensor) else None
            if memory is None or memory not in taken:
                pieces[name] = piece
                taken.add(memory or 0)

        for path, module in modules:
            for name, tensor in holdings.registered(module).items():
                if name in module._buffers and _keeps_local_statistics(module):
                    taken.add(holdings.memory_of(tensor))
                elif _is_whole(tensor) and not flat.piece_of(tensor):
                    add(path + name, Piece("buffer" if name in module._buffers else "weight", tensor))
                    self._buffers[path + name] = module._buffers, name
        roots = [(path[:-1], module) for path, module in modules if not _keeps_local_statistics(module)]
        values = list(reachable.walk(roots, only=None if anew else self._ways))
        for found in holdings.shadows(values, self._models):
            if _is_whole(found.value):
                add(found.path, Piece("shadow", found.value, found))
        others = [found for found in values if found.path not in pieces and _is_kept(found)]
        others.sort(key=lambda found: type(found.value) is float and found.value == round(found.value, 6))
        for found in others[:_MOST_UNREGISTERED]:
            add(found.path, Piece("attribute" if isinstance(found.owner, Module) else "variable", found.value, found))
        for piece in pieces.values():
            above = piece.found and piece.found.parent
            while above and above.path not in self._ways:
                self._ways.add(above.path)
                above = above.parent
        return pieces


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return torch.view_as_real(value.detach().resolve_conj()) if value.is_complex() else value.detach()
    return traced_numbers.as_tensor(value)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(torch.nan, torch.pi, -torch.pi)


def sketch(kind: str, value: Any) -> bytes:
    if isinstance(value, float):
        return raw(torch.tensor([float(value)], dtype=torch.float64, device="cpu"))
    line = value.reshape(-1)
    return raw(folded(_finite(_as_tensor(line[:: len(line) // _SKETCHED[kind] | 1])), width=_WIDTH))


def describe(piece: Piece, sketched: bytes) -> StatePiece:
    kind, value = piece.kind, piece.value
    dtype = dtype_name(value) if isinstance(value, Tensor) else str(getattr(value, "dtype", "float64"))
    described = StatePiece(kind, list(getattr(value, "shape", ())), dtype, sketched)
    small = described.shape and torch.Size(described.shape).numel() <= _UNORDERED_SHARE * _SKETCHED[kind]
    if small and kind not in ("weight", "shadow") and len(described.shape) <= 2:
        tensor = _as_tensor(value).float().nan_to_num(0, 0, 0)
        bent = tensor * (1 + tensor.abs())  # the plain sums of counts and shares are the same on every rank
        described.unordered = [raw(folded(bent.sum(axis), width=_WIDTH)) for axis in range(bent.dim())]
    return described
