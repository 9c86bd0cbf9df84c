"""Joins what several ranks held into what one device would hold."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .tensors import signs

_CLOSE = 1e-4  # relative
_MOST_COMPARED = 4096  # elements of a row, when rows are paired


def batch_dimension(pieces: Sequence[Tensor], shape: Sequence[int]) -> int | None:
    """Return the dimension along which the pieces fill `shape`. In the others they may be shorter, as with padding."""
    if not pieces or any(piece.dim() != len(shape) for piece in pieces):
        return None
    sizes = list(zip(*(piece.shape for piece in pieces)))
    for fits in (operator.eq, operator.le):  # a micro-batch may be padded to the length of a sample in another
        for dimension in range(len(shape)):
            others = (other for other in range(len(shape)) if other != dimension)
            if sum(sizes[dimension]) == shape[dimension] and all(
                fits(max(sizes[each]), shape[each]) for each in others
            ):
                return dimension
    return None


def of_peers(pieces: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Join what ranks that work on one batch held. Each has all of it, or a part along some dimension."""
    if len({piece.dim() for piece in pieces} | {len(shape)}) == 1 and len(pieces) > 1:
        for dimension in reversed(range(1, len(shape))):
            rest = {(*piece.shape[:dimension], *piece.shape[dimension + 1 :]) for piece in pieces}
            if len(rest) == 1 and sum(piece.shape[dimension] for piece in pieces) == shape[dimension]:
                return torch.cat(list(pieces), dimension)
    return pieces[0]


@dataclass(frozen=True)
class Arrangement:
    """Where the ranks' rows lie in one device's tensor. By default they are end to end, and padded on the right."""

    order: Tensor | None = None  # for each of the ranks' rows, end to end, its row on one device
    left_padded: bool = False

    def rows(self, size: int) -> Tensor | None:
        """Return `order` for a dimension in which each row takes several places, as when heads are folded into it."""
        if self.order is None or size % len(self.order):
            return None
        return torch.arange(size, device="cpu").view(len(self.order), -1)[self.order].flatten()

    def _end_to_end(self, joined: Tensor, dimension: int) -> Tensor:
        rows = self.rows(joined.shape[dimension])
        return joined if rows is None else joined.index_select(dimension, rows.to(joined.device))

    def _blocks(self, joined: Tensor, pieces: Sequence[Tensor], dimension: int) -> Iterator[Tensor]:
        offset = 0
        for piece in pieces:
            sizes = zip(piece.shape, joined.shape)
            index = [slice(full - size, full) if self.left_padded else slice(size) for size, full in sizes]
            index[dimension] = slice(offset, offset + piece.shape[dimension])
            offset += piece.shape[dimension]
            yield joined[tuple(index)]

    def fill(self, joined: Tensor, pieces: Sequence[Tensor]) -> None:
        """Write the pieces into their places in `joined`, if they fit, and leave its padding alone."""
        dimension = batch_dimension(pieces, joined.shape)
        if dimension is None:
            return
        ordered = self._end_to_end(joined, dimension)
        for block, piece in zip(self._blocks(ordered, pieces, dimension), pieces):
            block.copy_(piece)
        rows = self.rows(joined.shape[dimension])
        if rows is not None:
            joined.index_copy_(dimension, rows.to(joined.device), ordered)

    def gap(self, joined: Tensor, pieces: Sequence[Tensor]) -> float:
        """Return the relative distance of `joined` from the pieces, which is 1 at most, and if they do not fit."""
        dimension = batch_dimension(pieces, joined.shape)
        if dimension is None:
            return 1.0
        return distance(list(self._blocks(self._end_to_end(joined, dimension), pieces, dimension)), pieces)

    def closest(self, joined: Tensor, pieces: Sequence[Tensor]) -> float:
        """Return the `gap` of this arrangement, or that of another order of the rows if it is smaller."""
        gap, dimension = self.gap(joined, pieces), batch_dimension(pieces, joined.shape)
        if dimension is None or gap < _CLOSE:
            return gap
        order = _paired_rows(joined, pieces, dimension, left_padded=self.left_padded)
        return min(gap, Arrangement(order, self.left_padded).gap(joined, pieces))


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().nan_to_num(0, 0, 0)


def distance(tensors: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    size = error = 0.0
    for own, other in zip(tensors, expected):
        if own.shape != other.shape:
            return 1.0
        if not (own.is_floating_point() or own.is_complex() or same(own, other)):
            return 1.0
        other = _plain(other)
        size, error = size + float(other.square().sum()), error + float((_plain(own) - other).square().sum())
    return float(min(1.0, (error / max(size, 1e-300)) ** 0.5))


def _paired_rows(joined: Tensor, pieces: Sequence[Tensor], dimension: int, *, left_padded: bool) -> Tensor:
    """Pair rows by sorting both sides on a random projection of the part that no padding has changed."""
    common = [min(sizes) for sizes in zip(*(piece.shape for piece in pieces))]

    def projected(tensor: Tensor) -> Tensor:
        for other, size in enumerate(common):
            if other != dimension:
                tensor = tensor.narrow(other, tensor.shape[other] - size if left_padded else 0, size)
        rows = _plain(tensor.movedim(dimension, 0)).unsqueeze(-1).flatten(1)
        rows = rows[:, :: rows.shape[1] // _MOST_COMPARED + 1]
        return (rows * signs(rows.shape[1]) * torch.arange(2, rows.shape[1] + 2, device="cpu").log()).sum(1)

    order = torch.empty(joined.shape[dimension], dtype=torch.int64, device="cpu")
    order[torch.cat([projected(piece) for piece in pieces]).argsort(stable=True)] = projected(joined).argsort(
        stable=True
    )
    return order


def _rest_is_padding(found: Arrangement, joined: Tensor, pieces: Sequence[Tensor]) -> bool:
    """Say whether all that the pieces leave free has one value. If not, it is other rows."""
    free = torch.ones_like(joined, dtype=torch.bool)
    found.fill(free, [torch.zeros_like(piece, dtype=torch.bool) for piece in pieces])
    rest = joined[free]
    return bool((rest == rest[:1]).all())


def arrangement_of(joined: Tensor, pieces: Sequence[Tensor]) -> Arrangement | None:
    """Find how `joined` is made of the pieces' rows, to within rounding, if it is."""
    dimension = batch_dimension(pieces, joined.shape)
    if dimension is None:
        return None
    widest = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces))]
    is_filled = all(widest[each] == size for each, size in enumerate(joined.shape) if each != dimension)
    close = max(_CLOSE, 4 * torch.finfo(joined.dtype).eps) if joined.is_floating_point() else _CLOSE
    for reordered in (False, True):
        for left in (False, True):
            found = Arrangement(_paired_rows(joined, pieces, dimension, left_padded=left) if reordered else None, left)
            if found.gap(joined, pieces) <= close and (is_filled or _rest_is_padding(found, joined, pieces)):
                return found
    return None


def same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.layout != torch.strided:
        return False
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def concatenated(pieces: Sequence[Tensor], *, like: Tensor) -> Tensor | None:
    """Return the pieces end to end, as a stand-in for `like`, or None if their shapes forbid it."""
    dimension = batch_dimension(pieces, like.shape) or 0
    rest = {(*piece.shape[:dimension], *piece.shape[dimension + 1 :], piece.dim(), piece.dtype) for piece in pieces}
    if len(rest) > 1 or not pieces[0].dim() or pieces[0].dtype != like.dtype:
        return None
    return torch.cat(list(pieces), dimension).to(like.device)


def joined_batches(batches: Sequence[Any]) -> Any:
    """Join batches leaf by leaf, as the default collation would have. Raises if their shapes differ."""
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(list(batches)) if first.dim() else first
    if isinstance(first, MutableMapping):
        joined = copy.copy(first)
        joined.update({key: joined_batches([batch[key] for batch in batches]) for key in first})
        return joined
    if not isinstance(first, (list, tuple)):
        return first
    if first and isinstance(first[0], (str, bytes)):
        return type(first)(item for batch in batches for item in batch)
    parts = [joined_batches(column) for column in zip(*batches)]
    return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
