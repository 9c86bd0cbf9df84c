"""One pass over a DataLoader, and what it has served so far."""

from __future__ import annotations

import collections
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from kvproof.guest.protocol.draws import BatchDraws, Draws

from . import stale_workers
from .tally import Tally
from .tensors import digest, row_digests, tensors_in, unwatched

_MOST_DIGESTS = 50_000
_BATCHES_BY_FIELD = 16
_BATCHES_WITH_DRAWS = 64
_SAMPLES_BY_WORKER = 64
current = threading.local()  # its `epoch` is the pass that is being drawn from


class Parcel:
    """A batch with its samples. Workers run ahead of the step, so the two must travel together."""

    def __init__(self, batch: object, samples: bytes | None, digests: list[int]) -> None:
        self.batch, self.samples, self.digests = batch, samples, digests
        worker = torch.utils.data.get_worker_info()
        self.worker = worker.id if worker else -1
        self.draws: list[Draws] = []

    def pin_memory(self) -> Parcel:
        pinned = copy.copy(self)
        pinned.batch = torch.utils.data._utils.pin_memory.pin_memory(self.batch)
        return pinned


class LoaderPass:
    def __init__(
        self, loader: DataLoader[object], start: Callable[[], Iterator[object]], source: tuple[str, int, int]
    ) -> None:
        self.loader, self._start, self.site = loader, start, source[0]
        self.source = source  # as in a LoaderBatch
        self.lock = threading.RLock()  # a thread of the script's may draw while the epoch is being listed
        self.threaded = False
        self._stale = stale_workers.are_stale(loader)
        self.iterator: Any = None
        self.remaining: Any = None  # the sampler's iterator; persistent workers share `iterator` between epochs
        self.indices: list[Any] = []  # each batch's, as the sampler gave them
        self.digests: list[int] = []  # of the first samples
        self.streams = isinstance(loader.dataset, IterableDataset)
        self.contents = Tally()  # of a stream
        self.by_worker: dict[int, Tally] = collections.defaultdict(Tally)
        self.worker_fields: dict[int, list[list[int]]] = {}  # as in an Epoch
        self.fields: list[list[int]] = []  # a digest of each tensor in a stream's first batches
        self.batches = self.largest_batch = 0
        self.most_batches = 0  # after which it is ended early; 0 for no limit
        self.ended = self.cut = self.evaluates = self.trains = False
        self.calls = (0, 0)  # the observer's counts of evaluations and trainings at the last batch
        self.held: Callable[[], object] = lambda: None  # the script's iterator, while it has one

    def open(self) -> None:
        if self.iterator is None:
            with self.running():
                self.iterator = self._start()
            self.remaining = getattr(self.iterator, "_sampler_iter", None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Mark the sampler's indices and the fetched batches as this epoch's. Workers forked inside keep the mark."""
        outer, current.epoch = getattr(current, "epoch", None), self
        try:
            yield
        finally:
            current.epoch = outer

    def draw(self) -> Parcel | None:
        """Return the loader's own next batch, or None at its end."""
        with self.lock:
            return self._draw()

    def draws_for(self, parcel: Parcel) -> BatchDraws | None:
        """Describe the random draws that went into one of the first batches."""
        if not parcel.draws or self.evaluates or self.batches > _BATCHES_WITH_DRAWS:
            return None
        return BatchDraws(*self.source, parcel.worker, self.streams, parcel.digests, parcel.draws, self._stale)

    def _note_worker(self, parcel: Parcel) -> None:
        served = self.by_worker[parcel.worker]
        if served.count < _SAMPLES_BY_WORKER:
            with unwatched():
                tensors = [each for each in tensors_in(parcel.batch) if each.dim() and each.layout == torch.strided]
                fields = self.worker_fields.setdefault(parcel.worker, [[] for _ in tensors])
                for rows, tensor in zip(fields, tensors):
                    # Each worker may number its own samples.
                    counts = tensor.dim() == 1 and len(tensor) > 2 and len(set(tensor.diff().tolist())) == 1
                    rows += [] if counts else row_digests(tensor[:_SAMPLES_BY_WORKER])
        served.add(parcel.digests)

    def _draw(self) -> Parcel | None:
        self.open()
        with self.running():
            parcel = next(self.iterator, None)
        if parcel is None:
            self.ended = True
            return None
        parcel = parcel if isinstance(parcel, Parcel) else Parcel(parcel, None, [])
        self.batches += 1
        self.largest_batch = max(self.largest_batch, len(parcel.digests))
        self.digests += parcel.digests[: _MOST_DIGESTS - len(self.digests)]
        if self.streams:
            self.contents.add(parcel.digests)
            if self.loader.num_workers > 1:
                self._note_worker(parcel)
        if self.batches <= _BATCHES_BY_FIELD and self.streams:
            with unwatched():
                self.fields.append(list(map(digest, tensors_in(parcel.batch))))
        return parcel
