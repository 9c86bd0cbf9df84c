"""Lists what an epoch holds, by running its sampler or its stream to the end without training."""

from __future__ import annotations

import contextlib
import itertools
import operator
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, Subset, SubsetRandomSampler

from .tensors import digest, leaves, seed

_MOST_INDICES = 2_000_000
_MOST_SAMPLES_READ = 20_000
_READING_MAX_CPU_S = 5.0
_READING_MAX_S = 30.0
_PROBES = 8


def _samplers(loader: Any) -> list[Any]:
    """List the loader's samplers, with those that they wrap."""
    found = [loader.batch_sampler, loader.sampler]
    for sampler in found:
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler", "_sampler"))
        found += [each for each in inner if each is not None and not any(each is known for known in found)]
    return [sampler for sampler in found if sampler is not None]


def _shuffles(sampler: Any) -> bool:
    return getattr(sampler, "shuffle", None) is True or isinstance(sampler, (RandomSampler, SubsetRandomSampler))


def _read(dataset: Any, index: Any) -> list[int]:
    seed(0)
    return [digest(leaf) for leaf in leaves(dataset[index])]


def _identity(dataset: Any) -> tuple[int, bool]:
    """Return a fingerprint, equal where ranks hold one dataset, and whether its samples can be read repeatably.

    The fingerprint is 0 if an index says nothing about its sample, as when every read is a fresh random draw.
    """
    probes = sorted({len(dataset) * part // _PROBES for part in range(_PROBES)})
    first, second = ([_read(dataset, index) for index in probes] for _ in range(2))
    steady = [[one for one, other in zip(*reads) if one == other] for reads in zip(first, second)]
    if len(probes) > 1 and all(read == first[0] for read in first):
        return 0, False
    return digest([len(dataset), steady]), first == second


def _time_to_read() -> Callable[..., bool]:
    """Return a test of whether reading may go on. A busy machine gets longer, so that it changes no verdict."""
    cpu_s, wall_s = time.process_time() + _READING_MAX_CPU_S, time.monotonic() + _READING_MAX_S
    return lambda *_: time.process_time() < cpu_s and time.monotonic() < wall_s


def _describe_indexed(epoch: Any, number: int) -> dict[str, Any]:
    dataset, drawn = epoch.loader.dataset, sum(len(batch) if isinstance(batch, list) else 1 for batch in epoch.indices)
    complete = epoch.ended
    with epoch.running():
        while not complete and drawn < _MOST_INDICES and epoch.iterator is not None:
            try:
                batch = epoch.iterator._next_index()
                drawn += len(batch) if isinstance(batch, list) else 1
            except StopIteration:
                complete = True
    batches = [batch if hasattr(batch, "__iter__") else [batch] for batch in epoch.indices]
    order = samples = [operator.index(index) for batch in batches for index in batch]
    while isinstance(dataset, Subset):
        dataset, samples = dataset.dataset, [int(dataset.indices[index]) for index in samples]
    fingerprint, repeatable = _identity(dataset)
    contents = []
    if repeatable and number == 1 and len(samples) <= _MOST_SAMPLES_READ:
        in_time = itertools.takewhile(_time_to_read(), samples)
        contents = [digest(_read(dataset, index)) for index in in_time]
    return {
        "order": order,
        "samples": samples,
        "contents": contents if len(contents) == len(samples) else [],
        "fingerprint": fingerprint,
        "batches": len(batches),
        "complete": complete,
    }


def _describe_stream(epoch: Any) -> dict[str, Any]:
    in_time = _time_to_read()
    while epoch.iterator is not None and not epoch.ended and len(epoch.digests) < _MOST_SAMPLES_READ and in_time():
        epoch.draw()
    return {
        "contents": epoch.digests * epoch.ended,
        # A constant field takes two values if the last batch is short.
        "fields": [digest(field) for field in zip(*epoch.fields) if len(set(field)) > 2],
        "batches": epoch.batches,
        "complete": epoch.ended,
    }


def describe(epoch: Any, number: int) -> dict[str, Any]:
    """`number` counts the epochs trained on this dataset, from 1."""
    samplers = _samplers(epoch.loader)
    found = {
        "site": epoch.site,
        "number": number,
        "planned_epochs": epoch.planned_epochs,
        "in_plain_loop": epoch.in_plain_loop,
        "trained_to_end": epoch.ended,
        "largest_batch": epoch.largest_batch,
        "shuffles": any(map(_shuffles, samplers)),
        "has_set_epoch": any(hasattr(sampler, "set_epoch") for sampler in samplers),
    }
    streams = isinstance(epoch.loader.dataset, IterableDataset)
    with contextlib.suppress(Exception):  # indices that are not numbers, or a dataset that cannot be read at will
        found.update(_describe_stream(epoch) if streams else _describe_indexed(epoch, number))
    return {**found, "served": epoch.digests}
