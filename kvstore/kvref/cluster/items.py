"""Turns the items of a request into values, refusing whatever does not fit the part that it names."""

from collections.abc import Iterator

import numpy as np

from kvref import compression, dtypes, reduction
from kvref.cluster import wire
from kvref.cluster.rounds import Contribution, HeldPart
from kvref.cluster.wire import Declaration, Host, Item, Malformed, Moments, Sum
from kvref.optimizer import State
from kvref.sparse import RowSparse, Value
from kvref.updates import Rule

_BYTE, _INDEX = np.dtype("uint8"), np.dtype("int64")


def take(arrays: Iterator[Host], shape: tuple[int, ...] | None, *allowed: dtypes.DType) -> Host:
    """Give the message's next array, in `shape` if there is one."""
    array = next(arrays, None)
    if array is None or array.dtype not in allowed:
        raise Malformed(f"an array of {allowed[0]} is missing")
    try:
        return array if shape is None else array.reshape(shape)
    except ValueError:
        raise Malformed(f"an array has {array.size} elements where the shape {shape} is due") from None


def take_rows(arrays: Iterator[Host], part: HeldPart) -> Host:
    rows = take(arrays, None, _INDEX).copy()
    if len(rows) and not (rows[0] >= 0 and rows[-1] < part.shape[0] and (rows[:-1] < rows[1:]).all()):
        raise Malformed(f"the rows of key {part.key!r} are not sorted, distinct and in range")
    return rows


def declaration_of(item: Item) -> Declaration:
    form = item.form
    if not isinstance(form, Declaration) or item.part >= form.parts:
        raise Malformed(f"the init of key {item.key!r} does not declare it")
    if form.rows * form.width * wire.dtype_named(form.dtype).itemsize > wire.PART_MAX_BYTES:
        raise Malformed(f"a part of key {item.key!r} is over the limit of {wire.PART_MAX_BYTES} bytes")
    return form


def _pushed(form: Sum, part: HeldPart, arrays: Iterator[Host]) -> Value:
    wide = reduction.accumulator(part.dtype, average=form.average)
    if form.threshold is not None:
        size = part.shape[0] * part.shape[1]
        packed = take(arrays, (-(-size // 4),), _BYTE)
        return compression.unpack(packed, size, form.threshold, wide).reshape(part.shape)
    if form.by_rows:
        rows = take_rows(arrays, part)
        return RowSparse(rows, take(arrays, (len(rows), part.shape[1]), wide), part.shape)
    return take(arrays, part.shape, wide, part.dtype)


def contribution_of(
    verb: str, item: Item, part: HeldPart, arrays: Iterator[Host], *, rank: int, rule: Rule | None
) -> Contribution:
    form = item.form
    if verb == "push" and isinstance(form, Sum):
        return Contribution(verb, _pushed(form, part, arrays), None, form.terms, form.average, rule)
    if verb != "push" and rank != 0:
        return Contribution(verb)
    if verb == "assign":
        return Contribution(verb, take(arrays, part.shape, part.dtype))
    if verb == "load" and isinstance(form, Moments):
        tables = {name: take(arrays, part.shape, dtypes.widened(part.dtype)) for name in form.names}
        return Contribution(verb, None, None if form.step is None else State(form.step, tables))
    raise Malformed(f"the {verb} of key {item.key!r} does not say what it holds")
