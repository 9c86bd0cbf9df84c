"""Joins what several ranks held into what one device would hold."""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch


def batch_dimension(pieces: Sequence[Any], shape: Sequence[int]) -> int | None:
    """Return the dimension along which the pieces fill `shape`. In the others they may be shorter, as with padding."""
    if any(piece.dim() != len(shape) for piece in pieces):
        return None
    sizes = list(zip(*(piece.shape for piece in pieces)))
    for dimension in range(len(shape)):
        others_fit = all(max(sizes[other]) == shape[other] for other in range(len(shape)) if other != dimension)
        if sum(sizes[dimension]) == shape[dimension] and others_fit:
            return dimension
    return None


def blocks(joined: Any, pieces: Sequence[Any], dimension: int, *, left_padded: bool = False) -> Iterator[Any]:
    """Yield the view of `joined` that stands for each piece."""
    offset = 0
    for piece in pieces:
        index = [
            slice(full - size, full) if left_padded else slice(size) for size, full in zip(piece.shape, joined.shape)
        ]
        index[dimension] = slice(offset, offset + piece.shape[dimension])
        offset += piece.shape[dimension]
        yield joined[tuple(index)]


def fill(joined: Any, pieces: Sequence[Any]) -> bool:
    """Write the pieces into their blocks of `joined`, if they fit, and leave its padding alone."""
    dimension = batch_dimension(pieces, joined.shape)
    if dimension is not None:
        for block, piece in zip(blocks(joined, pieces, dimension), pieces):
            block.copy_(piece)
    return dimension is not None


def same(first: Any, second: Any) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.layout != torch.strided:
        return False
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def concatenated(pieces: Sequence[Any], *, like: Any) -> Any:
    """Return the pieces end to end, on the device of `like`, or None if their shapes forbid it."""
    if len(pieces) == 1:
        return pieces[0].to(like.device)
    dimension = batch_dimension(pieces, like.shape) or 0
    rest = {(*piece.shape[:dimension], *piece.shape[dimension + 1 :], piece.dim()) for piece in pieces}
    return torch.cat(list(pieces), dimension).to(like.device) if len(rest) == 1 and pieces[0].dim() else None


def joined_batches(batches: Sequence[Any]) -> Any:
    """Join batches leaf by leaf, as the default collation would have. Raises if their shapes differ."""
    first = batches[0]
    if isinstance(first, torch.Tensor):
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
