"""Reads the end of a loss's autograd graph: what the loss is divided by, and whether it is linear in its sums."""

from __future__ import annotations

import math
from typing import Any

import torch

from .tensors import number

_MOST_NODES = 256
_CURVES = ("Sqrt", "Rsqrt", "Log", "Exp", "Pow", "Reciprocal", "Abs", "Tanh", "Sigmoid")
_CURVED_SUMS = ("LinalgVectorNorm", "Norm", "Std", "Var", "Logsumexp")
_MEAN = 1  # a loss node's `reduction`; 0 is none


def last_divisor(loss: Any) -> float:
    """Return the product of the constants that divide a loss after its last reduction."""
    node, divisor = loss.grad_fn, 1.0
    while node is not None and node.name().startswith(("Div", "Mul", "Add", "Neg")):
        if node.name().startswith("Div"):
            divisor *= number(getattr(node, "_saved_other", None)) or 1.0
        node = node.next_functions[0][0]
    return divisor


def _shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def _sums_rows(node: Any, kind: str) -> bool:
    """Say whether a node reduces the first dimension of something other than a weight."""
    reduces = kind in ("Sum", "Mean", *_CURVED_SUMS) or getattr(node, "_saved_reduction", 0) != 0
    if not reduces or hasattr(node.next_functions[0][0], "variable"):
        return False
    return 0 in (getattr(node, "_saved_dim", None) or (0,))


def _divisor(node: Any, kind: str) -> float | None:
    """Return what a node with a single number for its result divides by, if that is a constant."""
    first, *others = node.next_functions
    if kind == "Mean" or getattr(node, "_saved_reduction", 0) == _MEAN:
        if kind.startswith("Nll"):
            return number(node._saved_total_weight)
        return None if first[0] is None else float(torch.Size(_shape(*first)).numel())
    if kind in ("Div", "Mul") and all(other is None for other, _ in others):
        constant = number(node._saved_other)
        return constant if kind == "Div" or not constant else 1 / constant
    return None


def structure(loss: Any) -> tuple[list[float], bool]:
    """Return the divisors in which the loss is linear, and whether a sum over rows enters it through a curve.

    Only scalars and vectors are followed. A graph that cannot be read has no divisor and no curve.
    """
    divisors, curved = [], False
    waiting = [(loss.grad_fn, loss.output_nr, False)]
    visited: set[tuple[Any, bool]] = set()
    try:
        while waiting and len(visited) < _MOST_NODES:
            node, output, bent = waiting.pop()
            if node is None or not node.next_functions or (node, bent) in visited or len(_shape(node, output)) > 1:
                continue
            visited.add((node, bent))
            kind = node.name().partition("Backward")[0]
            bent = bent or kind in _CURVED_SUMS or (kind.startswith(_CURVES) and kind != "Expand")
            curved |= bent and _sums_rows(node, kind)
            if not bent and _shape(node, output) in ((), (1,)):
                divisor = _divisor(node, kind)
                divisors += [divisor] if divisor is not None and math.isfinite(divisor) else []
            for position, (below, index) in enumerate(node.next_functions):
                waiting.append((below, index, bent or (kind == "Div" and position == 1)))
    except (AttributeError, RuntimeError):  # these fields are private to torch
        return [], False
    return divisors, curved
