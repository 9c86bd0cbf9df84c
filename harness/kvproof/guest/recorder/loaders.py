"""Follows every DataLoader: records a rank's samples, and serves a replay the ranks' samples, collated again."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader, Dataset, default_collate

from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.guest.protocol.script import Ending, Occurrence

from . import draws, epoch_listing, source_lines
from .batches import collated_again
from .changes import note_change
from .libraries import fork_workers
from .loader_pass import LoaderPass, Parcel, current
from .observer import Observer
from .patching import wrap
from .tape import Reader, Writer
from .tensors import digest, pickled, random_state_kept, unwatched

_AUDITED_EPOCHS = 4  # of one loop, among those that were not trained to their end
_MOST_STEPS_AFTER_CUT = 4  # a library may have fetched some batches ahead
_EVALUATION_BATCHES = 16  # of an evaluation that follows an early end
_POLL_S = 0.25


class _Iterator:
    def __init__(self, loaders: Loaders, epoch: LoaderPass) -> None:
        self._loaders, self._epoch = loaders, epoch
        epoch.held = weakref.ref(self)

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> object:
        return self._loaders.next_batch(self._epoch)

    def __len__(self) -> int:
        return len(self._epoch.loader)

    def __getattr__(self, name: str) -> object:
        self._epoch.open()
        return getattr(self._epoch.iterator, name)

    def __del__(self) -> None:
        if self._epoch.cut or not self._epoch.trains:
            self._epoch.iterator = self._epoch.remaining = None  # its workers end with it


class Loaders:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._tape = observer.tape
        self._datasets: dict[str, list[Dataset[object]]] = collections.defaultdict(list)
        self._passes: collections.Counter[tuple[str, int]] = collections.Counter()
        self._fetched: list[LoaderPass] = []  # since the last backward pass
        self._trained: list[LoaderPass] = []
        self._lengths: dict[int, int] = {}
        self._hurrying = False
        self.before_batch: list[Callable[[LoaderPass], None]] = []  # or before it is found that there is none
        self.on_batch: list[Callable[[LoaderPass, Parcel, LoaderBatch], None]] = []  # each may add to the event
        if observer.plan.limit_s:
            observer.before_update.append(self._start_clock)
        wrap(DataLoader, "__iter__", self._iterate)
        wrap(DataLoader, "__len__", self._length)
        checks = ("data.coverage", "data.order")
        wrap(torch.utils.data, "dataloader._BaseDataLoaderIter._next_index", self._next_index, needed_by=checks)
        for kind in ("Map", "Iterable"):
            wrap(torch.utils.data, f"_utils.fetch._{kind}DatasetFetcher.fetch", self._fetch, needed_by=checks[:1])

    def _fetch(self, original: Callable[..., object], fetcher: Any, indices: object) -> object:
        collate = fetcher.collate_fn
        if getattr(current, "epoch", None) is None:  # a loader with an iterator of its own making
            return original(fetcher, indices)

        def collate_into_parcel(samples: Any) -> Parcel:
            listed = fetcher.auto_collation and isinstance(samples, list)
            keep = self._tape.recording and listed and collate is not default_collate
            with unwatched():
                kept = pickled(samples) if keep else None
                digests = list(map(digest, samples if listed else [samples]))
            draws.fetch.for_batch = True
            return Parcel(collate(samples), kept, digests)

        fetcher.collate_fn = collate_into_parcel
        try:
            with draws.fetch.recording(for_batch=not fetcher.auto_collation) as drawn:
                parcel = original(fetcher, indices)
            if isinstance(parcel, Parcel):
                parcel.draws = list(drawn.values())
            return parcel
        finally:
            fetcher.collate_fn = collate

    def _next_index(self, original: Callable[..., object], iterator: object) -> object:
        indices = original(iterator)
        if getattr(current, "epoch", None) is not None:
            current.epoch.indices.append(indices)
        return indices

    def _iterate(self, original: Callable[..., Iterator[object]], loader: DataLoader[object]) -> _Iterator:
        site = source_lines.site()
        datasets = self._datasets[site]
        if not any(loader.dataset is known for known in datasets):
            datasets.append(loader.dataset)
        stream = (site, [known is loader.dataset for known in datasets].index(True))
        self._passes[stream] += 1
        if loader.num_workers:  # only a forked worker inherits the recorder
            fork_workers(loader)
        epoch = LoaderPass(loader, lambda: original(loader), (*stream, self._passes[stream]))
        if not self._tape.replaying:
            with self._tape.paused():
                epoch.open()
        return _Iterator(self, epoch)

    def _length(self, original: Callable[..., int], loader: DataLoader[object]) -> int:
        """A replay's epoch has as many batches as the ranks' had, and its schedule must be told so."""
        length = original(loader)
        if not self._tape.listening:
            return length
        if length in self._observer.plan.life.lengths:
            note_change("in a run with short epochs, the training loader declared their length", may_crash=True)
            return min(length, self._observer.plan.epoch_batches)
        place = ("length", source_lines.site(), source_lines.place(next(source_lines.frames())))
        key = self._tape.key(*place)
        if self._tape.recording:
            self._tape.put(key, length)
        if isinstance(self._tape, Reader):
            for recorded in self._tape.get(key)[:1]:
                self._lengths[id(loader)] = recorded * self._tape.dealt
        return self._lengths.get(id(loader), length)

    def _note_evaluation(self, epoch: LoaderPass) -> None:
        """A batch that was followed by evaluation alone shows that the epoch is not for training."""
        calls = (self._observer.evaluations, self._observer.trainings)
        undecided = epoch in self._fetched and not (epoch.trains or epoch.evaluates or epoch.threaded)
        if undecided and calls[0] > epoch.calls[0] and calls[1] == epoch.calls[1]:
            epoch.evaluates = True
            self._observer.channel.send(LoaderUse(*epoch.source, training=False))
            if isinstance(self._tape, Writer) and self._tape.recording:
                self._tape.forget_batches(epoch.source)
            if self._hurrying or self._observer.plan.epoch_batches:
                # Ranks whose shards differ by a few batches must still differ, since that may hang them.
                epoch.most_batches = _EVALUATION_BATCHES + self._declared_batches(epoch) % _EVALUATION_BATCHES
        epoch.calls = calls

    def _declared_batches(self, epoch: LoaderPass) -> int:
        with self._tape.paused():
            return epoch_listing.length_of(epoch.loader)

    def declared_batches(self) -> int:
        """Return the length of the longest training loader, or 0 if none declares one."""
        return max(map(self._declared_batches, self._trained), default=0)

    def _ends_early(self, epoch: LoaderPass) -> bool:
        if 0 < epoch.most_batches <= epoch.batches != self._declared_batches(epoch) and not epoch.cut:
            epoch.cut = True
            what = "each epoch of a short run" if epoch.trains else f"an evaluation at {epoch.site}"
            note_change(f"{what} was ended early", may_crash=True)
        return epoch.cut

    def _start_clock(self, _: object) -> None:
        if self._tape.window == 0:
            threading.Thread(target=self._stop_in_time, daemon=True).start()

    def _stop_in_time(self) -> None:
        """Only the report ends here. The script goes on, so that no other rank is left waiting."""
        clock = epoch_listing.Clock(self._observer.plan.limit_s)
        while clock.runs():
            time.sleep(_POLL_S)
        self._observer.channel.send(Ending("stopped"))

    def next_batch(self, epoch: LoaderPass) -> object:
        epoch.threaded |= threading.current_thread() is not threading.main_thread()
        self._note_evaluation(epoch)
        for asked in self.before_batch:
            asked(epoch)
        self._fetched = [*(other for other in self._fetched if other is not epoch), epoch]
        if self._ends_early(epoch):
            raise StopIteration
        with self._tape.paused():
            recorded = None
            if isinstance(self._tape, Reader) and self._tape.replaying:
                recorded = self._tape.get_batches(epoch.source)
            if recorded is None:
                parcel = epoch.draw()
            else:
                parcel = Parcel(collated_again(epoch.loader, recorded), None, []) if recorded else None
            if isinstance(self._tape, Writer) and self._tape.recording and not epoch.evaluates:
                batch = pickled(parcel.batch) if parcel else None
                if parcel is None or batch:
                    self._tape.put_batch(epoch.source, (batch, parcel.samples) if parcel else None)
        if parcel is None:
            raise StopIteration
        if recorded is None:
            event = LoaderBatch(*epoch.source, size=len(parcel.digests), digest=hash(tuple(parcel.digests)))
            for listener in self.on_batch:
                listener(epoch, parcel, event)
            self._observer.channel.send(event)
            drawn = epoch.draws_for(parcel)
            if drawn:
                self._observer.channel.send(drawn)
        if not epoch.evaluates:
            self._tape.align_randomness(epoch.site)
        return parcel.batch

    def note_backward(self) -> None:
        """The loaders in use at a backward pass feed the training, unlike one that was only looked through."""
        # A batch that was fetched ahead of an evaluation made its loader look like that evaluation's.
        evaluations = self._observer.evaluations
        fetched = [e for e in self._fetched if not e.evaluates or (e.calls[0] == evaluations and not e.ended)]
        for epoch in [epoch for epoch in fetched if epoch.held() is not None and not epoch.ended] or fetched[-1:]:
            if not epoch.trains and epoch.batches:
                epoch.trains = True
                epoch.most_batches = 0 if epoch.threaded else self._observer.plan.epoch_batches
                self._observer.channel.send(LoaderUse(*epoch.source))
                self._trained.append(epoch)
        self._fetched = []

    def go_on_to_next_epoch(self) -> bool:
        """If the steps ran out within the first epoch, end it early, so that the start of the second is seen too."""
        epochs = self._trained
        if self._hurrying:
            return epochs[-1].cut and self._tape.window < self._observer.plan.steps + _MOST_STEPS_AFTER_CUT
        if not epochs or len({epoch.site for epoch in epochs}) < len(epochs) or self._observer.plan.limit_s:
            return False
        if any(epoch.threaded for epoch in epochs):  # each rank's thread is ahead by another number of batches
            return False
        self._hurrying = True
        self.list_epochs()
        note_change("the ranks' first epoch was ended early, to reach the second")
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
                    with epoch.lock:
                        key = list(numbers).index(dataset), numbers[dataset]
                        channel.send(epoch_listing.describe(epoch, *key, plan, channel))
