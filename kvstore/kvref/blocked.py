"""The fast path for large sums on the CPU. It gives the same bits as `reduction.merge` followed by copies.

A block is summed and handed to every output while it is still in the cache, and threads share the blocks.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvref import arrays, dtypes
from kvref.arrays import Dense
from kvref.sparse import Value
from kvref.workspace import Workspace

_LEAST_ELEMENTS = 2**15
_BLOCK_BYTES = 2**20
_LEAST_BLOCK_BYTES = 2**12
_BYTES_PER_THREAD = 2**21  # Below this, starting a thread costs more than it saves.

Flat = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Job:
    terms: list[Flat]
    targets: list[Flat]


def suits(stored: Dense, terms: Sequence[Value], targets: Sequence[Dense], workspace: Workspace) -> bool:
    """Say whether a key is large, and all its arrays are alike, dense and contiguous in the CPU's memory."""
    return (
        arrays.raw(stored).size >= _LEAST_ELEMENTS
        and workspace.free_bytes >= _LEAST_BLOCK_BYTES
        and all(_is_flat(getattr(value, "raw", value), stored.dtype) for value in (stored, *terms, *targets))
    )


def _is_flat(memory: object, dtype: dtypes.DType) -> bool:
    return type(memory) is np.ndarray and memory.flags.c_contiguous and memory.dtype == dtype


def job(terms: Sequence[Any], targets: Sequence[Dense]) -> Job:
    return Job([arrays.raw(term).reshape(-1) for term in terms], [arrays.raw(out).reshape(-1) for out in targets])


def independent(jobs: Sequence[Job]) -> bool:
    """Say whether blocks may run in any order: no target overlaps another array, other than its own term exactly."""
    spans = sorted(
        (flat.ctypes.data, flat.nbytes, owner, written)
        for owner, one in enumerate(jobs)
        for written, flats in ((False, one.terms), (True, one.targets))
        for flat in flats
    )
    end_of_any = end_of_written = 0
    for (start, length, _), same in itertools.groupby(spans, key=lambda span: span[:3]):
        written = any(span[3] for span in same)
        if start < (end_of_any if written else end_of_written):
            return False
        end_of_any = max(end_of_any, start + length)
        end_of_written = max(end_of_written, start + length if written else 0)
    return True


def run(jobs: Sequence[Job], workspace: Workspace, most_threads: int) -> None:
    """Write the sum of each job's terms to all of its targets."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    worthwhile = sum(one.terms[0].nbytes for one in jobs) // _BYTES_PER_THREAD
    threads = max(1, min(most_threads, cores, worthwhile, workspace.free_bytes // _LEAST_BLOCK_BYTES))
    block_bytes = min(_BLOCK_BYTES, workspace.free_bytes // threads // _LEAST_BLOCK_BYTES * _LEAST_BLOCK_BYTES)
    # Threads take blocks from one iterator over a list, so a slow thread holds nobody up.
    blocks = iter([(one, part) for one in jobs for part in _parts(one.terms[0], block_bytes)])
    # The threads last for one call, so that a process can fork between calls.
    with workspace.reserve(threads * block_bytes) as scratch, ThreadPoolExecutor(threads) as pool:
        own, *others = arrays.raw(scratch.buffer).reshape(threads, block_bytes)
        helpers = [pool.submit(_work, blocks, buffer) for buffer in others]
        _work(blocks, own)
        for helper in helpers:
            helper.result()


def _parts(flat: Flat, block_bytes: int) -> list[slice]:
    length = block_bytes // dtypes.widened(flat.dtype).itemsize
    return [slice(start, start + length) for start in range(0, len(flat), length)]


def _work(blocks: Iterator[tuple[Job, slice]], buffer: NDArray[np.uint8]) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        for one, part in blocks:
            total = one.terms[0][part]
            wide = dtypes.widened(total.dtype)
            scratch = buffer.view(wide)[: len(total)]
            for term in one.terms[1:]:
                total = np.add(total, term[part], out=scratch, dtype=wide)
            stored, *outputs = (target[part] for target in one.targets)
            stored[:] = total
            for output in outputs:
                output[:] = stored
