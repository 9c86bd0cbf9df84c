"""The global norm of a step's gradients, and the factor that clips it."""

import math
from collections.abc import Sequence

import numpy as np

from kvref import sparse
from kvref.sparse import Value

_SHRINK = 2.0**-600


def global_norm(totals: Sequence[Value]) -> float:
    """Give the 2-norm over all elements of all totals. It is finite if they are, short of float64's own limit."""
    norm = math.sqrt(sum(_sum_of_squares(total, 1.0) for total in totals))
    if math.isinf(norm):  # Squares of float64 elements overflow long before the elements do.
        return math.sqrt(sum(_sum_of_squares(total, _SHRINK) for total in totals)) / _SHRINK
    return norm


def _sum_of_squares(total: Value, scale: float) -> float:
    with np.errstate(all="ignore"):
        elements = sparse.payload(total).astype(np.float64)
        elements *= scale
        elements *= elements
        return float(elements.sum())


def clip_factor(norm: float, max_norm: float | None) -> float:
    """Give what to multiply the gradients by. A norm that is not finite cannot be clipped."""
    return max_norm / norm if max_norm is not None and max_norm < norm < math.inf else 1.0
