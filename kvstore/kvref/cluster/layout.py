"""How a key is cut into parts, and which server holds each.

A part is what one message carries and one update covers, so a large key is in transit while its first parts are
being summed. It is a run of whole rows, or a stretch of one very long row.
"""

import math
import zlib
from typing import NamedTuple

from kvref.cluster.wire import PART_MAX_BYTES
from kvref.keys import Key, Layout


class Part(NamedTuple):
    key: Key
    number: int
    server: int
    first_row: int
    rows: int
    first_column: int
    width: int
    span: slice
    """Its place in the flattened array."""
    nbytes: int


def home_server(key: Key, servers: int) -> int:
    """Give the server of a key's first part. It depends on the key alone, so workers need not agree on an order."""
    return zlib.crc32(repr(key).encode()) % servers


def _even_runs(length: int, longest: int) -> list[tuple[int, int]]:
    """Cut `length` into the fewest runs of up to `longest`, as (start, length). Nothing is one empty run."""
    count = max(1, -(-length // longest))
    return [(length * i // count, length * (i + 1) // count - length * i // count) for i in range(count)]


def cut(key: Key, layout: Layout, *, servers: int, big_array_bound: int) -> list[Part]:
    """Give parts that cover the key once, in order. Those of a big key go round the servers."""
    row_count, row_width = math.prod(layout.shape[:1]), math.prod(layout.shape[1:])
    spread = servers if layout.size >= big_array_bound else 1
    most = max(1, min(PART_MAX_BYTES // layout.dtype.itemsize, layout.size // spread))
    if layout.size == 0:
        blocks = [(0, row_count, 0, row_width)]
    elif row_width <= most:
        blocks = [(first, rows, 0, row_width) for first, rows in _even_runs(row_count, most // row_width)]
    else:
        blocks = [(row, 1, first, width) for row in range(row_count) for first, width in _even_runs(row_width, most)]
    home, parts = home_server(key, servers), []
    for number, (first_row, rows, first_column, width) in enumerate(blocks):
        start, size = first_row * row_width + first_column, rows * width
        server, span = (home + number % spread) % servers, slice(start, start + size)
        parts.append(
            Part(key, number, server, first_row, rows, first_column, width, span, size * layout.dtype.itemsize)
        )
    return parts
