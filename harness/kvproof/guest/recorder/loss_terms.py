"""Measures the gradients nearest to the loss, by their values alone.

However a mean over n elements is written, its backward pass holds a gradient with n elements that are not zero, and
nearly always one in which each is 1/n. So gradients are followed from the loss, for as long as their elements have one
size, and a few operators further.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.events import LossTerm

from . import source_lines
from .tensors import address, number, unwatched

_FARTHEST = 6
_MOST_UNIFORM, _MOST_OTHERS = 256, 24  # in one backward pass
_SITE = "kvproof site"


def _notes(node: Any) -> dict[str, str]:
    notes: dict[str, str] = node.metadata
    return notes


def note_site(result: object) -> None:
    """Mark the line at which a scalar was made. It only words the report."""
    if type(result) is Tensor and result.requires_grad and not result.dim() and result.grad_fn is not None:
        _notes(result.grad_fn).setdefault(_SITE, source_lines.site())


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and value.is_floating_point() and not value.is_meta


class LossTerms:
    def __init__(self) -> None:
        self._seed: Tensor | None = None  # the last scalar before autograd started, which is the loss's own gradient
        self._followed: dict[int, tuple[Tensor, LossTerm]] = {}  # held, so that no other takes its address
        self._position = self._uniform = self._others = 0

    def outside_autograd(self, result: object) -> None:
        if self._position:
            self._followed, self._position, self._uniform, self._others = {}, 0, 0, 0
        self._seed = result if isinstance(result, Tensor) and _is_plain(result) and result.numel() == 1 else None

    def follow(self, arguments: Any, result: Any) -> LossTerm | None:
        """Take in one operator of a backward pass, and return its term if it makes one."""
        if not self._position and self._seed is not None:
            self._followed = {address(self._seed): (self._seed, self._measure(self._seed, LossTerm(0, 1, 1, 1), ""))}
        self._position += 1
        if not (self._followed and _is_plain(result) and result.numel()):
            return None
        followed = (each for each in arguments if _is_plain(each) and each.numel() and address(each) in self._followed)
        sources = [(each, self._followed[address(each)][1]) for each in followed]
        if not sources:
            return None
        tensor, source = max(sources, key=lambda each: each[1].position)
        if source.distance and (self._others >= _MOST_OTHERS or result.numel() == 1):
            return None
        node = torch._C._current_autograd_node()
        site = _notes(node).get(_SITE) if node is not None and tensor.numel() == 1 else None
        term = self._measure(result, source, site or source.site)
        term.from_scalar = tensor.numel() == 1
        term.summand = term.position if term.from_scalar else source.summand
        self._others += term.distance > 1
        self._uniform += not term.distance
        if term.nonzero and term.distance < _FARTHEST and self._uniform < _MOST_UNIFORM:
            self._followed[address(result)] = (result, term)
        return term if result.numel() > 1 else None

    def _measure(self, gradient: Tensor, source: LossTerm, site: str) -> LossTerm:
        with unwatched(), torch.no_grad():
            sizes = gradient.abs()
            nonzero, largest = int(sizes.count_nonzero()), number(sizes.max()) or 0.0
            total = number(sizes.sum(dtype=torch.float64)) or 0.0
        if not source.distance and total >= largest * nonzero * (1 - 1e-6) > 0:
            return LossTerm(self._position, nonzero, largest, total, site=site)
        return LossTerm(self._position, nonzero, source.weight, total, source.distance + 1, site=site)
