"""Lists what an epoch holds, by running its sampler or its stream to the end without training."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, SubsetRandomSampler

from kvproof.guest.protocol import epochs
from kvproof.guest.protocol.script import Plan, Progress

from . import stale_workers
from .channel import Channel
from .loader_pass import LoaderPass
from .tally import Tally
from .tensors import digest, leaves, seed

_FEWEST_OF_ENDLESS = 200_000  # a sampler that gives more indices, and twice its dataset, is taken never to end
_BATCHES_AT_ONCE = 256  # too few to start the garbage collector, which would walk the sampler's own long list
_QUICK_SAMPLES = 20_000
_QUICK_CPU_S = 1.5
_LATER_EPOCH_CPU_S = 0.25
_PATIENT_SHARE = 1 / 5  # of the time allowed for a listing
_MOST_CHOSEN = 1 << 20
_WALL_PER_CPU = 6  # a busy machine gets longer, so that it changes no verdict
_PROBES = 16


class Clock:
    """Bounds some work. Given a channel, it tells kvproof that the work goes on."""

    def __init__(self, cpu_s: float, channel: Channel | None = None) -> None:
        self._channel, self._cpu_s = channel, cpu_s
        self._began, self._began_cpu = time.monotonic(), time.process_time()
        self._checked = self._began
        self.used = 0.0  # as a share of the time allowed

    def runs(self) -> bool:
        now = time.monotonic()
        if now - self._checked > 0.25:
            self._checked = now
            if self._channel:
                self._channel.send(Progress())
            spent_s = max(time.process_time() - self._began_cpu, (now - self._began) / _WALL_PER_CPU)
            self.used = spent_s / self._cpu_s
        return self.used < 1


def _reading_clock(plan: Plan, channel: Channel) -> Clock:
    return Clock(max(_QUICK_CPU_S, plan.listing_s * _PATIENT_SHARE) if plan.patient else _QUICK_CPU_S, channel)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _samplers(loader: DataLoader[object]) -> list[object]:
    """List the loader's samplers, with those that they wrap."""
    found: list[object] = [loader.batch_sampler, loader.sampler]
    for sampler in found:
        inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler", "_sampler"))
        found += [each for each in inner if each is not None and not any(each is known for known in found)]
    return [sampler for sampler in found if sampler is not None]


def _shuffles(sampler: object) -> bool:
    return getattr(sampler, "shuffle", None) is True or isinstance(sampler, (RandomSampler, SubsetRandomSampler))


def _read(dataset: Dataset[object], index: object) -> list[int]:
    seed(0)
    sample = dataset[index]
    with torch._C.DisableTorchFunction():  # for speed
        return [digest(leaf) for leaf in leaves(sample)]


def length_of(sized: Any) -> int:
    """Return 0 for what declares no length."""
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        return len(sized)
    return 0


def _identity(dataset: Dataset[object], keys: list[object]) -> tuple[int, bool]:
    """Return a fingerprint, equal where ranks hold one dataset, and whether its samples can be read repeatably.

    The fingerprint is 0 if an index says nothing about its sample, as when every read is a fresh random draw. It is of
    the length alone for a dataset that is read by other `keys` than the numbers below that.
    """
    length = length_of(dataset)
    probes = keys or random.Random(0).sample(range(length), min(length, _PROBES))
    first, second = ([_read(dataset, index) for index in probes] for _ in range(2))
    steady = [[one for one, other in zip(*reads) if one == other] for reads in zip(first, second)]
    if len(probes) > 1 and all(read == first[0] for read in first):
        return 0, False
    return digest([length] if keys else [length, steady]), first == second


class _Listing:
    """What a sampler gives, summed up as it comes."""

    def __init__(self, loader: DataLoader[object], plan: Plan) -> None:
        dataset = loader.dataset
        self._subsets: list[Any] = []  # each one's indices: a list, an array or a tensor
        self.length = length_of(dataset) or length_of(loader.sampler)
        while isinstance(dataset, Subset):
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self.dataset = dataset
        self.order, self.samples = Tally(), Tally(length_of(dataset))
        self.first_pass = Tally().report()  # as many samples as give each to one rank
        self._share = math.ceil((self.length or _FEWEST_OF_ENDLESS) / plan.world)
        self.numbered = bool(length_of(dataset))
        self.chosen: list[object] = []  # an even draw of the keys, to read
        self._most_chosen, self._thinning = _MOST_CHOSEN if plan.patient else _QUICK_SAMPLES, 1
        self._random = random.Random(plan.rank)

    @property
    def is_endless(self) -> bool:
        return self.order.count > max(_FEWEST_OF_ENDLESS, 2 * self.length)

    def add(self, keys: list[Any]) -> None:
        missing = self._share - self.order.count
        self.order.add_to_order(self._numbers(keys))
        for indices in self._subsets:
            keys = indices[keys].tolist() if hasattr(indices, "dtype") else list(map(indices.__getitem__, keys))
        numbers = self._numbers(keys)
        if 0 < missing <= len(numbers):
            self.samples.add(numbers[:missing])
            self.first_pass, numbers = self.samples.report(), numbers[missing:]
        self.samples.add(numbers)
        self.chosen += self._random.sample(keys, int(len(keys) / self._thinning + self._random.random()))
        if len(self.chosen) > self._most_chosen:
            self.chosen = self._random.sample(self.chosen, len(self.chosen) // 2)
            self._thinning *= 2

    def _numbers(self, keys: list[Any]) -> array.array[int]:
        try:
            return array.array("q", keys)
        except (TypeError, OverflowError):
            self.numbered = False
            return array.array("q", map(digest, keys))

    def read(self, clock: Clock) -> epochs.Tally:
        contents = Tally()
        for key in itertools.takewhile(lambda _: clock.runs(), self._random.sample(self.chosen, len(self.chosen))):
            contents.add([digest(_read(self.dataset, key))])
        return contents.report()


def _batches(epoch: LoaderPass) -> Iterator[Any]:
    if epoch.batches and not epoch.indices:
        raise LookupError("the loader's batches did not come from its sampler")
    return itertools.chain(epoch.indices, () if epoch.ended else epoch.remaining)


def _list_indexed(epoch: LoaderPass, found: epochs.Epoch, plan: Plan, channel: Channel) -> None:
    listing, clock, remaining = _Listing(epoch.loader, plan), Clock(plan.listing_s, channel), _batches(epoch)
    # Without a batch sampler, a sampler may still give lists, for a dataset that makes the batches itself.
    first = next(iter(epoch.indices), None)
    dimensions = getattr(first, "ndim", 0)
    batched = epoch.loader.batch_sampler is not None or isinstance(first, (list, range)) or dimensions > 0
    batches, complete = 0, False
    while not (complete or listing.is_endless) and clock.runs():
        some = list(itertools.islice(remaining, _BATCHES_AT_ONCE))
        listing.add(list(itertools.chain.from_iterable(some)) if batched else some)
        batches, complete = batches + len(some), len(some) < _BATCHES_AT_ONCE
    found.batches, found.complete, found.endless = batches, complete, listing.is_endless and not complete
    found.order, found.declared_length = listing.order.report(), listing.length
    found.samples = listing.first_pass if found.endless else listing.samples.report()
    try:
        keys = [] if listing.numbered else listing.chosen[:_PROBES]
        found.fingerprint, found.readable = _identity(listing.dataset, keys)
    except Exception as error:  # as where only a worker opens its files
        found.fingerprint, found.unreadable = digest([length_of(listing.dataset)]), _described(error)
    if found.readable and complete and found.number == 1 and (plan.patient or found.order.count <= _QUICK_SAMPLES):
        try:
            found.contents = listing.read(_reading_clock(plan, channel))
        except Exception as error:  # it matters only where the indices do not tell the samples apart
            found.unread = _described(error)


def _list_stream(epoch: LoaderPass, found: epochs.Epoch, plan: Plan, channel: Channel) -> None:
    clock = _reading_clock(plan, channel) if found.number == 1 else Clock(_LATER_EPOCH_CPU_S, channel)
    length = length_of(epoch.loader.dataset)
    while not epoch.ended and clock.runs():
        epoch.draw()
        # Give up on a stream that is plainly too long. A rank may declare the whole length, and give only its share.
        if clock.used > 0.25 and epoch.contents.count / clock.used < length / plan.world / 2:
            break
    found.contents, found.batches, found.complete = epoch.contents.report(), epoch.batches, epoch.ended
    # A constant field takes two values if the last batch is short.
    found.fields = [digest(field) for field in zip(*epoch.fields) if len(set(field)) > 2]
    found.declared_length, found.readable = length, True
    if found.number == 1:
        found.workers = [epoch.by_worker[worker].report() for worker in sorted(epoch.by_worker)]
        found.worker_fields = [epoch.worker_fields[worker] for worker in sorted(epoch.worker_fields)]


def describe(epoch: LoaderPass, dataset: int, number: int, plan: Plan, channel: Channel) -> epochs.Epoch:
    """`number` counts the epochs trained on this dataset, from 1."""
    samplers = _samplers(epoch.loader)
    found = epochs.Epoch(
        site=epoch.site,
        dataset=dataset,
        number=number,
        streams=epoch.streams,
        trained_to_end=epoch.ended,
        largest_batch=epoch.largest_batch,
        shuffles=any(map(_shuffles, samplers)),
        has_set_epoch=any(hasattr(sampler, "set_epoch") for sampler in samplers),
        served=list(epoch.digests),
    )
    try:
        with stale_workers.own_reading(epoch.loader):
            (_list_stream if epoch.streams else _list_indexed)(epoch, found, plan, channel)
    except Exception as error:  # the script's sampler or stream, at a point that training has not reached
        found.problem = _described(error)
    return found
