"""Row-sparse arrays: a few rows of a large table, the rest being zero."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvref import arguments, arrays, dtypes
from kvref.arrays import Dense
from kvref.errors import ArgumentError
from kvref.placement import HOST, Device

Rows: TypeAlias = NDArray[np.int64]


class RowSparse:
    """`data[i]` is row `indices[i]` of an array of `shape`. Indices may come in any order; repeated ones add up.

    The indices stay on the host. The array's device and dtype are those of `data`, which is not copied.
    """

    __slots__ = ("_data", "_indices", "_shape")

    def __init__(self, indices: Any, data: Any, shape: Sequence[int]) -> None:
        if not isinstance(shape, tuple | list) or not shape:
            raise ArgumentError(f"A row-sparse shape is a tuple of at least one size, not {shape!r:.60}.")
        self._shape = tuple(arguments.integer("A size", size) for size in shape)
        self._hold(row_numbers(indices, self._shape[0]), arrays.as_dense(data))

    def _hold(self, rows: Rows, data: Dense) -> None:
        due = (len(rows), *self._shape[1:])
        if data.size == 0 and 0 in due:
            data = data.reshape(due)
        if data.shape != due:
            raise ArgumentError(f"{len(rows)} rows of shape {self._shape} need data of shape {due}, not {data.shape}.")
        self._indices, self._data = rows.view(), data
        self._indices.flags.writeable = False

    @property
    def indices(self) -> Rows:
        return self._indices

    @property
    def data(self) -> Dense:
        return self._data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> dtypes.DType:
        return self._data.dtype

    @property
    def device(self) -> Device:
        return arrays.device_of(self._data)

    def to_dense(self) -> Dense:
        """Give the whole array, new, on the same device."""
        merged = sum_rows([self], self.device, dtypes.widened(self.dtype))
        whole = arrays.zeros(self._shape, self.dtype, self.device)
        put_rows(whole, merged.indices, merged.data)
        return whole

    def __repr__(self) -> str:
        return f"<rows {np.array2string(self._indices, separator=', ')} of {self._shape} {self.dtype} on {self.device}>"


Value: TypeAlias = Dense | RowSparse


def row_numbers(ids: Any, row_count: int) -> Rows:
    """Flatten ids of any shape, device and dtype into new int64 row numbers, keeping their order."""
    try:
        given = np.asarray(ids).reshape(-1)
    except ValueError:
        raise ArgumentError("Row ids must form an array, and these are ragged.") from None
    if given.dtype.kind not in "iuf":
        raise ArgumentError(f"Row ids must be numbers, not {given.dtype}.")
    # numpy would round `row_count` to the dtype of narrow floats, or overflow it.
    wide = given.astype(np.promote_types(given.dtype, np.float64)) if given.dtype.kind == "f" else given
    wrong = ~((wide >= 0) & (wide < row_count) & (wide == np.round(wide)))
    if wrong.any():
        raise ArgumentError(f"Row id {given[wrong][0]} is not one of the rows 0 to {row_count - 1}.")
    return given.astype(np.int64)


def take_rows(table: Dense, rows: Rows) -> Dense:
    taken: Dense = table[arrays.moved(rows, arrays.device_of(table))]
    return taken


def put_rows(table: Dense, rows: Rows, data: Dense) -> None:
    """Overwrite distinct rows in place."""
    device = arrays.device_of(table)
    table[arrays.moved(rows, device)] = arrays.moved(data, device, table.dtype)


def sum_rows(values: Sequence[RowSparse], device: Device, dtype: dtypes.DType) -> RowSparse:
    """Add matching rows in the order given, into new data with sorted, distinct indices."""
    rows = np.unique(np.concatenate([value.indices for value in values]))
    shape = values[0].shape
    total = arrays.zeros((len(rows), *shape[1:]), dtype, device)
    for value in values:
        places = np.searchsorted(rows, value.indices)
        data = value.data
        if len(np.unique(places)) < len(places):
            # A GPU would add repeated rows atomically, in no fixed order.
            places, repeats = np.unique(places, return_inverse=True)
            data = np.zeros((len(places), *shape[1:]), dtype)
            np.add.at(data, repeats, arrays.raw(arrays.moved(value.data, HOST, dtype)))
        put_rows(total, places, take_rows(total, places) + arrays.moved(data, device, dtype))
    return RowSparse(rows, total, shape)


def fill(target: RowSparse, rows: Rows, data: Dense) -> None:
    """Make `target` hold a copy of these rows and no others."""
    target._hold(rows.copy(), arrays.copy_to(data, target.device, target.dtype))


def device_of(value: Value) -> Device:
    return value.device if isinstance(value, RowSparse) else arrays.device_of(value)


def payload(value: Value) -> Dense:
    """Give the elements that a value really holds."""
    return value.data if isinstance(value, RowSparse) else value


def with_payload(value: Value, data: Dense) -> Value:
    """Give a value laid out like `value` that holds `data`."""
    return RowSparse(value.indices, data, value.shape) if isinstance(value, RowSparse) else data


def densified(value: Value) -> Dense:
    return value.to_dense() if isinstance(value, RowSparse) else value


def dense_copy(value: Value, device: Device) -> Dense:
    """Give a new dense array on `device`. Rows that a sparse value lacks are not touched, so they cost no memory."""
    if isinstance(value, RowSparse):
        return RowSparse(value.indices, arrays.moved(value.data, device), value.shape).to_dense()
    return arrays.copy_to(value, device)
