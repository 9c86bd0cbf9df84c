"""Follows the script's state through torch's operators, to see what reaches the loss and what went into each piece.

Each storage has a mask. Its low bits are origins. Then each piece of state has two: one for the values that come
from it within this rank, and one for those that have been through a collective.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import source_lines

ORIGINS = {"reduced": 1, "broadcast": 2, "pooled": 4, "picked": 8, "local": 16}
_ORIGIN_BITS = 6
_POOLING = re.compile(
    r"(nan)?(sum|mean|median)|(var|std)(_mean)?|a?(min|max|minmax)|(linalg_vector_)?norm|logsumexp|bincount|histc"
    r"|(add|b)?mm|mv|dot|index_add|scatter_(add|reduce)|sort|kthvalue"
)
_PICKING = re.compile("randint|randperm|multinomial")
_OVERWRITING = frozenset(["copy", "zero", "fill", "normal", "uniform", "random", "bernoulli"])
_STORING = frozenset(["copy", "fill", "index_put", "index_put_impl", "index_copy", "scatter"])
_PRODUCTS = frozenset(["mm", "addmm", "bmm", "mv", "cdist_forward", "euclidean_dist"])
_BINS_PER_E = 50_000  # numbers that differ by an epsilon are taken for the same
_MOST_NUMBERS = 4096


class Mark:
    """What is known of one storage."""

    __slots__ = ("mask", "multiple", "own", "site", "stored", "trained")

    def __init__(self) -> None:
        self.mask = 0
        self.own = 0  # the bit of the piece that it holds
        self.site = ""
        self.trained = False
        self.stored = False  # the last write replaced a part of it
        self.multiple = 0.0  # of a mean, if that is what it holds


def _storage(tensor: Tensor) -> Any:
    try:
        return getattr(tensor, "_local_tensor", tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse, or under vmap
        return None


def mark_of(tensor: Tensor) -> Mark:
    """torch keeps a storage's Python object, with its attributes, for as long as the storage."""
    storage = _storage(tensor)
    if storage is None:
        return Mark()
    mark: Mark | None = storage.__dict__.get("_kvproof")
    if mark is None:
        mark = storage._kvproof = Mark()
    return mark


def share_of_storage(tensor: Tensor) -> float:
    storage = _storage(tensor)
    return 1.0 if storage is None else float(tensor.numel() * tensor.element_size() / max(1, storage.nbytes()))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _bin(value: float) -> int | None:
    """A round number is a constant of the script's as often as not."""
    if not math.isfinite(value) or math.isclose(value, float(f"{value:.3g}"), rel_tol=1e-7):
        return None
    return round(math.log(abs(value)) * _BINS_PER_E)


@functools.lru_cache(maxsize=None)
def _describe(operator: Any) -> tuple[str, str, bool, bool]:
    """Return an operator's sort, its name, whether it writes to its first argument, and whether it is pointwise."""
    space, _, rest = str(operator).partition(".")
    full = rest.partition(".")[0]
    name = full.strip("_").replace("foreach_", "")
    if "c10d" in space:
        sort = "ignored" if any(word in name for word in ("wait", "wrap", "barrier", "send")) else "collective"
    elif name.startswith("lift_fresh"):
        sort = "lifted"
    elif getattr(operator, "is_view", False) or name.endswith("_like") or name.startswith("new_"):
        sort = "ignored"
    elif name == "local_scalar_dense":
        sort = "item"
    else:
        sort = "each" if full.startswith("_foreach") else "norm" if "batch_norm" in name else "plain"
    return sort, name, full.endswith("_"), torch.Tag.pointwise in getattr(operator, "tags", ())


@functools.lru_cache(maxsize=None)
def _origin(name: str) -> int:
    return ORIGINS["pooled"] if _POOLING.fullmatch(name) else ORIGINS["picked"] if _PICKING.fullmatch(name) else 0


def _multiple_of_a_mean(name: str, arguments: Any, inputs: list[Tensor], output: Tensor) -> float:
    if name in ("mean", "var", "std"):
        return 1.0
    if name == "sum":
        return inputs[0].numel() / max(1, output.numel())
    if name in ("clone", "to_copy", "copy") and len(inputs) == 1:
        return mark_of(inputs[0]).multiple
    if name in ("mul", "div") and len(inputs) == 1 and type(arguments[1]) in (int, float) and arguments[1]:
        return float(mark_of(inputs[0]).multiple * arguments[1] ** (1 if name == "mul" else -1))
    return 0.0


class Flow:
    def __init__(self, tell: Callable[[str, list[str]], None]) -> None:
        """`tell` gets what has happened to which pieces, the first time."""
        self._tell = tell
        self._bits: dict[str, int] = {}
        self.unreduced = 0  # the first bit of every piece
        self._told: dict[str, int] = {}
        self._numbers: dict[int, int] = {}  # the masks of Python's numbers, by their bins
        self._earlier_numbers: dict[int, int] = {}

    def bit(self, name: str) -> int:
        if name not in self._bits:
            self._bits[name] = 1 << (_ORIGIN_BITS + 2 * len(self._bits))
            self.unreduced |= self._bits[name]
        return self._bits[name]

    def by_any_way(self, mask: int) -> int:
        return (mask | mask >> 1) & self.unreduced

    def note(self, how: str, mask: int) -> None:
        new = mask & self.unreduced & ~self._told.get(how, 0)
        if new:
            self._told[how] = self._told.get(how, 0) | new
            self._tell(how, [name for name, bit in self._bits.items() if bit & new])

    def is_noted(self, how: str, name: str) -> bool:
        return bool(self._told.get(how, 0) & self._bits.get(name, 0))

    def note_number(self, value: float, mask: int) -> None:
        """A number is known again by its value, or by what `math.sqrt` and a division make of that."""
        place = _bin(value) if mask and len(self._numbers) < _MOST_NUMBERS else None
        for each in () if place is None else (place, place // 2, -place, -place // 2):
            self._numbers[each] = self._numbers.get(each, 0) | mask

    def forget_old_numbers(self) -> None:
        self._earlier_numbers, self._numbers = self._numbers, {}

    def _mask_of_number(self, value: float) -> int:
        place, mask = _bin(value) if self._numbers or self._earlier_numbers else None, 0
        for each in () if place is None else (place - 1, place, place + 1):
            mask |= self._numbers.get(each, 0) | self._earlier_numbers.get(each, 0)
        return mask

    def follow(self, operator: Any, args: Any, kwargs: Any, result: Any, *, in_model: bool) -> None:
        sort, name, writes, pointwise = _describe(operator)
        if sort == "plain":
            outputs = _tensors([args[0] if writes else result])
            self._pass_on(name, [*args, *kwargs.values()], outputs, writes, pointwise, in_model)
        elif sort == "each":
            for position, output in enumerate(_tensors([args[0] if writes else result])):
                row = [each[position] if type(each) in (list, tuple) else each for each in args]
                self._pass_on(name, row, [output], writes, False, in_model)
        elif sort == "norm":
            trains = len(args) > 5 and args[5] is not False
            for statistic in _tensors(args[3:5]) if trains else ():
                mark_of(statistic).mask |= ORIGINS["local"]
            self._pass_on(name, args[:3] if trains else args, _tensors([result])[:1], False, False, in_model)
        elif sort == "collective":
            self._exchange(name, args, result)
        elif sort == "item" and type(result) is float:
            self.note_number(result, mark_of(args[0]).mask)
        elif sort == "lifted" and result.is_floating_point() and result.numel() and result.device.type == "cpu":
            for end in (0, -1):
                mark_of(result).mask |= self._mask_of_number(float(result[(end,) * result.dim()]))

    def _pass_on(
        self, name: str, arguments: Any, outputs: list[Tensor], writes: bool, pointwise: bool, in_model: bool
    ) -> None:
        inputs = _tensors(arguments)
        replaces = writes and name in _OVERWRITING and bool(inputs) and share_of_storage(inputs[0]) >= 1
        inputs = inputs[1:] if replaces else inputs
        size = outputs[0].numel() if pointwise and outputs else 0
        full = small = own = 0
        site = ""
        for tensor in inputs:
            mark = mark_of(tensor)
            own, site = own | mark.own, site or mark.site
            if size and tensor.numel() < size and (tensor.dim() < outputs[0].dim() or len(tensor) == 1):
                small |= mark.mask
            else:
                full |= mark.mask
        for each in arguments:
            if type(each) is float:
                small |= self._mask_of_number(each)
        if small & ~full and size > 1:
            self.note("applied", self.by_any_way(small & ~full))
        mask = full | small | _origin(name)
        if name in _PRODUCTS:
            self.note("multiplied", self.by_any_way(mask))
        for output in outputs:
            mark = mark_of(output)
            if own and (mark.trained or (in_model and not writes)):
                self.note("computed-with", own)
            if not mark.trained:
                mark.mask, mark.site = mask, source_lines.site() if own or mark.own else site
                mark.stored = writes and name in _STORING and not replaces
                mark.multiple = _multiple_of_a_mean(name, arguments, inputs, output)

    def _exchange(self, name: str, args: Any, result: Any) -> None:
        mask = ORIGINS["broadcast" if name in ("broadcast", "recv") else "reduced"]
        for tensor in _tensors(args):
            mask |= mark_of(tensor).mask
        mask = mask & ~self.unreduced | (mask & self.unreduced) << 1
        for output in _tensors([result]) or _tensors(args[:1]):
            mark = mark_of(output)
            mark.mask, mark.multiple = 0 if mark.trained else mask, 0.0
