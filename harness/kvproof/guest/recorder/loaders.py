"""Follows every DataLoader: records a rank's samples, and serves a replay the ranks' samples, collated again."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader, IterableDataset, default_collate

from kvproof.guest.protocol import epochs
from kvproof.guest.protocol.script import Occurrence

from . import epoch_listing, outline, source_lines
from .batches import collated_again
from .observer import Observer
from .patching import wrap
from .tally import Tally
from .tensors import digest, pickled, random_state_kept, tensors_in, unwatched

_AUDITED_EPOCHS = 4  # of one loop, among those that were not trained to their end
_MOST_STEPS_AFTER_CUT = 4  # a library may have fetched some batches ahead
_MOST_DIGESTS = 50_000
_BATCHES_BY_FIELD = 16
_current = threading.local()


class _Parcel:
    """A batch with its samples. Workers run ahead of the step, so the two must travel together."""

    def __init__(self, batch: Any, samples: bytes | None, digests: list[int]) -> None:
        self.batch, self.samples, self.digests = batch, samples, digests

    def pin_memory(self) -> _Parcel:
        return _Parcel(torch.utils.data._utils.pin_memory.pin_memory(self.batch), self.samples, self.digests)


class Epoch:
    """One pass over a loader."""

    def __init__(self, loader: Any, start: Callable[[], Any], source: tuple[Any, ...], site: str) -> None:
        self.loader, self._start, self.source, self.site = loader, start, source, site
        self.planned_epochs, self.in_plain_loop = outline.loop_turns(), outline.in_plain_loop()
        self.iterator: Any = None
        self.remaining: Any = None  # the sampler's iterator; persistent workers share `iterator` between epochs
        self.indices: list[Any] = []  # each batch's, as the sampler gave them
        self.digests: list[int] = []  # of the first samples
        self.streams = isinstance(loader.dataset, IterableDataset)
        self.contents = Tally()  # of a stream
        self.fields: list[list[int]] = []  # a digest of each tensor in a stream's first batches
        self.batches = self.largest_batch = 0
        self.ended = self.cut = self.evaluates = self.trains = False
        self.calls = (0, 0)  # the observer's counts of evaluations and trainings at the last batch
        self.held: Callable[[], Any] = lambda: None  # the script's iterator, while it has one

    def open(self) -> None:
        if self.iterator is None:
            with self.running():
                self.iterator = self._start()
            self.remaining = getattr(self.iterator, "_sampler_iter", None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Mark the sampler's indices and the fetched batches as this epoch's. Workers forked inside keep the mark."""
        outer, _current.epoch = getattr(_current, "epoch", None), self
        try:
            yield
        finally:
            _current.epoch = outer

    def draw(self) -> _Parcel | None:
        """Return the loader's own next batch, or None at its end."""
        self.open()
        with self.running():
            parcel = next(self.iterator, None)
        if parcel is None:
            self.ended = True
            return None
        parcel = parcel if isinstance(parcel, _Parcel) else _Parcel(parcel, None, [])
        self.batches += 1
        self.largest_batch = max(self.largest_batch, len(parcel.digests))
        self.digests += parcel.digests[: _MOST_DIGESTS - len(self.digests)]
        if self.streams:
            self.contents.add(parcel.digests)
        if self.batches <= _BATCHES_BY_FIELD and self.streams:
            with unwatched():
                self.fields.append(list(map(digest, tensors_in(parcel.batch))))
        return parcel


class _Iterator:
    def __init__(self, loaders: Loaders, epoch: Epoch) -> None:
        self._loaders, self._epoch = loaders, epoch
        epoch.held = weakref.ref(self)

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return self._loaders.next_batch(self._epoch)

    def __len__(self) -> int:
        return len(self._epoch.loader)

    def __getattr__(self, name: str) -> Any:
        self._epoch.open()
        return getattr(self._epoch.iterator, name)

    def __del__(self) -> None:
        if not self._epoch.trains:
            self._epoch.iterator = self._epoch.remaining = None  # its workers end with it


class Loaders:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._tape: Any = observer.tape
        self._datasets: dict[str, list[Any]] = collections.defaultdict(list)
        self._passes: collections.Counter[Any] = collections.Counter()
        self._fetched: list[Epoch] = []  # since the last backward pass
        self._trained: list[Epoch] = []
        self._lengths: dict[Any, int] = {}
        self._hurrying = False
        wrap(DataLoader, "__iter__", self._iterate)
        wrap(DataLoader, "__len__", self._length)
        checks = ("data.coverage", "data.order")
        wrap(torch.utils.data, "dataloader._BaseDataLoaderIter._next_index", self._next_index, needed_by=checks)
        for kind in ("Map", "Iterable"):
            wrap(torch.utils.data, f"_utils.fetch._{kind}DatasetFetcher.fetch", self._fetch, needed_by=checks[:1])

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        collate = fetcher.collate_fn
        if getattr(_current, "epoch", None) is None:  # a loader with an iterator of its own making
            return original(fetcher, indices)

        def collate_into_parcel(samples: Any) -> _Parcel:
            listed = fetcher.auto_collation and isinstance(samples, list)
            keep = self._tape.recording and listed and collate is not default_collate
            with unwatched():
                kept = pickled(samples) if keep else None
                digests = list(map(digest, samples if listed else [samples]))
            return _Parcel(collate(samples), kept, digests)

        fetcher.collate_fn = collate_into_parcel
        try:
            return original(fetcher, indices)
        finally:
            fetcher.collate_fn = collate

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        if getattr(_current, "epoch", None) is not None:
            _current.epoch.indices.append(indices)
        return indices

    def _iterate(self, original: Callable[..., Any], loader: Any) -> Any:
        site = source_lines.site()
        datasets = self._datasets[site]
        if not any(loader.dataset is known for known in datasets):
            datasets.append(loader.dataset)
        stream = (site, [known is loader.dataset for known in datasets].index(True))
        self._passes[stream] += 1
        if loader.num_workers:  # only a forked worker inherits the recorder
            loader.multiprocessing_context = multiprocessing.get_context("fork")
        epoch = Epoch(loader, lambda: original(loader), (*stream, self._passes[stream]), site)
        if not self._tape.replaying:
            with self._tape.paused():
                epoch.open()
        return _Iterator(self, epoch)

    def _length(self, original: Callable[..., int], loader: Any) -> int:
        """A replay's epoch has as many batches as the ranks' had, and its schedule must be told so."""
        length = original(loader)
        if not self._tape.listening:
            return length
        place = ("length", source_lines.site(), source_lines.place(next(source_lines.frames())))
        key = self._tape.key(*place)
        if self._tape.recording:
            self._tape.put(key, length)
        for recorded in self._tape.get(key)[:1]:
            self._lengths[id(loader)] = recorded * self._tape.dealt
        return self._lengths.get(id(loader), length)

    def _note_evaluation(self, epoch: Epoch) -> None:
        """A batch that was followed by evaluation alone shows that the epoch is not for training."""
        calls = (self._observer.evaluations, self._observer.trainings)
        if epoch in self._fetched and not epoch.trains and calls[0] > epoch.calls[0] and calls[1] == epoch.calls[1]:
            epoch.evaluates = True
            if self._tape.recording:
                self._tape.forget_batches(epoch.source)
        epoch.calls = calls

    def next_batch(self, epoch: Epoch) -> Any:
        self._note_evaluation(epoch)
        self._fetched = [*(other for other in self._fetched if other is not epoch), epoch]
        if epoch.cut:
            raise StopIteration
        with self._tape.paused():
            recorded = self._tape.get_batches(epoch.source) if self._tape.replaying else None
            if recorded is None:
                parcel = epoch.draw()
            else:
                parcel = _Parcel(collated_again(epoch.loader, recorded), None, []) if recorded else None
            if self._tape.recording and not epoch.evaluates:
                batch = parcel and pickled(parcel.batch)
                if parcel is None or batch:
                    self._tape.put_batch(epoch.source, parcel and (batch, parcel.samples))
        if parcel is None:
            raise StopIteration
        if not epoch.evaluates:
            self._tape.align_randomness(epoch.site)
        return parcel.batch

    def note_backward(self) -> None:
        """The loaders in use at a backward pass feed the training, unlike one that was only looked through."""
        fetched = [epoch for epoch in self._fetched if not epoch.evaluates]
        for epoch in [epoch for epoch in fetched if epoch.held() is not None and not epoch.ended] or fetched[-1:]:
            if not epoch.trains and epoch.batches:
                epoch.trains = True
                self._trained.append(epoch)
        self._fetched = []

    def go_on_to_next_epoch(self) -> bool:
        """If the steps ran out within the first epoch, end it early, so that the start of the second is seen too."""
        epochs = self._trained
        if self._hurrying:
            return epochs[-1].cut and self._tape.window < self._observer.plan.steps + _MOST_STEPS_AFTER_CUT
        if not epochs or len({epoch.site for epoch in epochs}) < len(epochs):
            return False
        self._hurrying = True
        self.list_epochs()
        self._observer.channel.send(Occurrence("epoch-cut", step=self._tape.window))
        for epoch in epochs:
            epoch.cut = True
        return True

    def list_epochs(self) -> None:
        """Report what the training epochs hold, to their ends, without training."""
        plan, channel = self._observer.plan, self._observer.channel
        if not plan.listing_s or channel.in_child:
            return
        at_site: collections.Counter[str] = collections.Counter()
        numbers: dict[int, int] = {}  # by dataset, in the order of first use, which is alike in every process
        # The script's own code runs here, so the function modes that place its tensors must stay on.
        with self._tape.paused(), _disable_current_modes(), random_state_kept():
            for epoch in self._trained:
                dataset = id(epoch.loader.dataset)
                at_site[epoch.site] += not epoch.ended
                numbers[dataset] = numbers.get(dataset, 0) + 1
                # The ranks' epochs are all compared with one device's first.
                is_compared = plan.role == "rank" or numbers[dataset] == 1
                if (epoch.ended or at_site[epoch.site] <= _AUDITED_EPOCHS) and is_compared and not epoch.cut:
                    found = epoch_listing.describe(epoch, numbers[dataset], plan, channel)
                    channel.send(epochs.Epoch(dataset=list(numbers).index(dataset), **found))
