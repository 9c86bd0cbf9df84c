"""Follows a step's random draws through torch's operators, to the tensors that they meet and to the backward pass.

Equal draws are no mistake by themselves: each rank may take another slice of one, or use it only to evaluate.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvproof.guest.protocol.draws import Draws, DrawUse

from . import source_lines
from .tensors import address, digest

_MOST_USES = 12  # of one draw
_MOST_ELEMENTS = 4096  # of a tensor, that go into its digest
_TAKE_FROM_FIRST = ("index", "index_select", "gather", "take", "masked_select", "embedding")
_CUTS = (*_TAKE_FROM_FIRST, "slice", "select", "split", "split_with_sizes", "unbind")
_LAYERS = {"mm": 0, "bmm": 0, "addmm": 1, "linear": 0, "convolution": 0, "embedding": 1}  # the input's position
_FEWEST_FOR_A_MEAN = 32


class Marks(NamedTuple):
    """The draws that went into a tensor, by their numbers."""

    near: frozenset[int] = frozenset()  # not yet through anything that takes a gradient
    far: frozenset[int] = frozenset()  # all


_NONE = Marks()


def operands(values: Any) -> list[Tensor]:
    nested = (each if isinstance(each, (list, tuple)) else (each,) for each in values)
    return [each for group in nested for each in group if isinstance(each, Tensor)]


def _some_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // _MOST_ELEMENTS | 1]


def short_digest(tensor: Tensor) -> int:
    return digest(_some_of(tensor)) if address(tensor) else 0


def _is_gate(tensor: Tensor) -> bool:
    values = _some_of(tensor)
    if values.is_complex():
        return False
    values = values.cpu().double()
    kept = values[values != 0]
    about_one = tensor.is_floating_point() and len(values) >= _FEWEST_FOR_A_MEAN and abs(values.mean() - 1) < 0.25
    return bool(about_one or (kept == kept[:1]).all())


def _only_picks(name: str, args: Any, operand: Tensor) -> bool:
    """Say whether the operator takes a part of the draw, or the draw only chooses rows or columns for all samples."""
    if name in _TAKE_FROM_FIRST and operand is args[0]:
        return True
    if name not in ("index", "index_select") or isinstance(args[0], torch.nn.Parameter):
        return False
    return name == "index_select" or (operand.dtype != torch.bool and len(operands(args[1:])) == 1)


def _rows(name: str, args: Any, operand: Tensor, result: Tensor) -> int:
    if not operand.dim() or not result.dim():
        return len(operand) if operand.dim() else 0  # as in a loss
    if name in _LAYERS:
        return len(operand) if operand is args[_LAYERS[name]] else 0
    if name in ("index", "index_put"):
        return len(operand) if args[1][0] is not None else 0
    spans = operand.dim() >= result.dim() and len(operand) == len(result)
    return len(operand) if spans or name in ("cat", "stack") else 0


class DrawUses:
    def __init__(self) -> None:
        self.followed: dict[int, Draws] = {}
        self._marks: weakref.WeakKeyDictionary[Any, Marks] = weakref.WeakKeyDictionary()  # by storage

    def _of(self, tensor: Tensor) -> Marks:
        return self._marks.get(tensor.untyped_storage(), _NONE) if address(tensor) else _NONE

    def mark(self, tensor: Tensor, near: frozenset[int], far: frozenset[int] = frozenset()) -> None:
        if address(tensor):
            old = self._of(tensor)
            self._marks[tensor.untyped_storage()] = Marks(old.near | near, old.far | near | far)

    def keep(self, numbers: set[int]) -> None:
        """Stop following all other draws."""
        self.followed = {number: each for number, each in self.followed.items() if number in numbers}
        left = {storage: Marks(near & numbers, far & numbers) for storage, (near, far) in self._marks.items()}
        self._marks = weakref.WeakKeyDictionary({storage: marks for storage, marks in left.items() if marks.far})

    def note_backward(self, args: Any) -> None:
        for tensor in operands(args):
            for number in self._of(tensor).far:
                self.followed[number].trains = True

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any], *, in_model: bool) -> Any:
        """Call the operator, and hand the marks of its arguments on to its results."""
        with torch._C.DisableTorchFunction():
            tensors = [] if name.endswith("_like") or name.startswith("new_") else operands(args)
            marks = list(map(self._of, tensors))
            far = _NONE.far.union(*(each.far for each in marks))
            near = _NONE.near.union(*(each.near for each in marks))
            learned = bool(near) and torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            uses = self._begin_uses(name, args, tensors, marks) if near else []  # it may overwrite its operand
        result = operator(*args, **kwargs)
        if far:
            with torch._C.DisableTorchFunction():
                results = operands([result])
                for operand, use in uses if results else ():
                    use.result, use.rows = short_digest(results[0]), _rows(name, args, operand, results[0])
                    use.learned, use.in_model, use.layer_input = learned, in_model, in_model and name in _LAYERS
                if near and results:
                    self._note_shaping(name, args, results[0])
                for each in results:
                    self.mark(each, _NONE.near if learned and len(tensors) > 1 else near, far)
        return result

    def _note_shaping(self, name: str, args: Any, result: Tensor) -> None:
        """Note an operator that takes a part of its first argument, or scales it up."""
        if name not in (*_CUTS, "mul", "div"):
            return
        for line in (self.followed[number] for number in self._of(args[0]).near):
            if name not in _CUTS:
                line.rescaled |= isinstance(args[1], float) and args[1] > 0 and (args[1] > 1) == (name == "mul")
            elif len(line.cuts) < _MOST_USES:
                line.cut |= not line.uses
                line.cuts.append([short_digest(args[0]), short_digest(result)])

    def _begin_uses(
        self, name: str, args: Any, tensors: list[Tensor], marks: list[Marks]
    ) -> list[tuple[Tensor, DrawUse]]:
        begun = []
        for operand, own in zip(tensors, marks):
            meeting = [self.followed[each] for each in own.near if any(each not in other.near for other in marks)]
            meeting = [each for each in meeting if len(each.uses) < _MOST_USES]
            if meeting and not _only_picks(name, args, operand):
                use = DrawUse(name, source_lines.site(), short_digest(operand), gate=_is_gate(operand))
                begun.append((operand, use))
                for each in meeting:
                    each.uses.append(use)
        return begun
