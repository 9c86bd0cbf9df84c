"""Sums and means in a fixed order.

A result is made in two stages, so that workers and servers can share the work: `merge` adds contributions in the
accumulator's type, its totals may be added to each other, and `finish` turns the last total into a mean if one is due.
"""

from collections.abc import Sequence

import numpy as np

from kvref import arrays, dtypes, placement, sparse
from kvref.arrays import Array, Dense
from kvref.placement import Device
from kvref.sparse import RowSparse, Value
from kvref.workspace import Workspace

_FLOAT64 = np.dtype("float64")
# A mean's terms are scaled by a power of two, which rounds nothing above 1e-300, so that even float64 cannot overflow.
_MEAN_SCALE = 2.0**-20


def accumulator(dtype: dtypes.DType, *, average: bool = False) -> dtypes.DType:
    return _FLOAT64 if average else dtypes.widened(dtype)


def merge(values: Sequence[Value], device: Device, workspace: Workspace, *, average: bool = False) -> Value:
    """Add values of one shape into a new total on `device`. The total is row-sparse if they all are."""
    dtype = accumulator(values[0].dtype, average=average)
    if average:
        values = [_term_of_mean(value) for value in values]
    if isinstance(values[0], RowSparse):
        rows = [value for value in values if isinstance(value, RowSparse)]
        if len(rows) == len(values):
            return sparse.sum_rows(rows, device, dtype)
    total = arrays.copy_to(sparse.densified(values[0]), device, dtype)
    memory = arrays.raw(total)
    # Add in the order given: float addition is not associative, and replicas must agree bit for bit.
    with np.errstate(over="ignore", invalid="ignore"), placement.activated(device):
        for value in values[1:]:
            term = value.to_dense() if isinstance(value, RowSparse) else value
            data, card = (term.raw, term.device.card) if isinstance(term, Array) else (term, None)
            if card == device.card and data.dtype == dtype:
                memory += data
            else:
                _add_in_pieces(total, term, workspace)
    return total


def _term_of_mean(value: Value) -> Value:
    term = arrays.copy_to(sparse.payload(value), sparse.device_of(value), _FLOAT64)
    term *= _MEAN_SCALE
    return sparse.with_payload(value, term)


def _add_in_pieces(total: Dense, term: Dense, workspace: Workspace) -> None:
    """Add a term in other memory or of another type to a contiguous total, by way of the workspace."""
    device = arrays.device_of(total)
    flat_total, flat_term = total.reshape(-1), term.reshape(-1)
    length = max(1, min(len(flat_total), workspace.free_bytes // total.dtype.itemsize))
    with workspace.reserve(length * total.dtype.itemsize, device=device) as scratch:
        buffer = arrays.placed(arrays.raw(scratch.buffer).view(total.dtype), device)
        for start in range(0, len(flat_total), length):
            part = flat_total[start : start + length]
            arrays.copy_into(buffer[: len(part)], flat_term[start : start + length])
            part += buffer[: len(part)]


def finish(total: Value, count: int, dtype: dtypes.DType, *, average: bool = False) -> Value:
    """Turn the total of `count` contributions to a key of `dtype` into their sum or mean, in the widened type."""
    if not average:
        return total
    mean = arrays.copy_to(sparse.payload(total), sparse.device_of(total))
    mean /= count * _MEAN_SCALE
    return sparse.with_payload(total, arrays.moved(mean, sparse.device_of(total), dtypes.widened(dtype)))


def fuse(sizes_bytes: Sequence[int], limit_bytes: float) -> list[range]:
    """Split positions into runs that travel together: each run fits the limit, or is one item."""
    runs, start, held = [], 0, 0
    for position, size in enumerate(sizes_bytes):
        if position > start and held + size > limit_bytes:
            runs.append(range(start, position))
            start, held = position, 0
        held += size
    return [*runs, range(start, len(sizes_bytes))] if sizes_bytes else []
