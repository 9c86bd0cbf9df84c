"""Floats and numpy arrays that compute as the plain ones do, and tell `Flow` what is made from them.

Only the perturbed replay is given any, so the ranks never see one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .flow import Flow

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]


def is_number(value: object) -> bool:
    """Say whether this is a float, or a plain array of numbers."""
    kind = type(value)
    if issubclass(kind, float) or kind is _Array:
        return True
    if numpy is None:
        return False
    array: Any = value
    return issubclass(kind, numpy.floating) or (kind is numpy.ndarray and array.dtype.kind in "fiu")


def mask_of(value: Any) -> int:
    return int(value.mask_) if type(value) in (_Float, _Array) else 0


def plain(value: Any) -> Any:
    return value.plain_ if type(value) is _Float else value.view(numpy.ndarray) if type(value) is _Array else value


def as_tensor(value: Any) -> Tensor:
    return torch.from_numpy(numpy.array(plain(value), dtype="float64", order="C"))


def traced(value: Any, mask: int, flow: Flow) -> Any:
    """Return a stand-in for a number, and any other value as it is."""
    if not is_number(value):
        return value
    value = plain(value)
    result: Any
    if numpy is not None and type(value) is numpy.ndarray:
        result = value.view(_Array)
        ends = [value.flat[0], value.flat[-1]] if value.size else []
    else:
        result, ends = _Float(value), [value]
        result.plain_ = value
    result.mask_, result.flow_ = mask, flow
    for end in ends:
        flow.note_number(float(end), mask)
    return result


def _computed(flow: Flow, function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    result = function(*map(plain, operands), **options)
    size = getattr(result, "size", 1) if is_number(result) else 0
    full = small = 0
    for each in operands:
        if mask_of(each) and getattr(each, "size", 1) < size:
            small |= mask_of(each)
        else:
            full |= mask_of(each)
    flow.note("applied", small & ~full)
    return traced(result, full | small, flow)


class _Traced:
    mask_ = 0
    flow_: Flow

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        options = {key: tuple(map(plain, each)) if key == "out" else plain(each) for key, each in options.items()}
        result = _computed(self.flow_, getattr(ufunc, method), *operands, **options)
        return outputs[0] if len(outputs) == 1 and outputs[0] is not None else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = plain(self)
        return (float, (value,)) if type(value) is float else value.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(plain(self))


class _Float(_Traced, float):
    plain_: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "plain_":
            raise AttributeError(name)
        return getattr(self.plain_, name)  # it may stand for one of numpy's


def _arithmetic(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Float, *others: Any) -> Any:
        return _computed(self.flow_, function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(_Float, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(_Float, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("neg", "abs"):
    setattr(_Float, f"__{_name}__", _arithmetic(getattr(operator, _name)))


class _Array(_Traced, numpy.ndarray if numpy else object):  # type: ignore[misc]
    def __array_finalize__(self, source: Any) -> None:
        if type(source) is _Array:
            self.mask_, self.flow_ = source.mask_, source.flow_
        else:
            self.flow_ = Flow(lambda *_: None)
