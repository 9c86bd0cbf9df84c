"""What the ranks consumed between two optimizer steps, handed to the replays one window at a time.

An event is found again by its key: its kind and place, the micro-batch, and how many like it came before. So an
evaluation on one rank alone does not shift the others, and every step starts afresh. kvproof deletes a window once
each replay has passed it, and a rank runs two windows ahead at most, which bounds the disk.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Optional, Tuple

from torch import Tensor

from kvproof.guest.protocol.shards import Shard, Split

from .channel import Channel
from .tensors import foreign_random_state, pickled, random_state, set_random_state

WINDOW_MAX_BYTES = 512 << 20
_WINDOWS_AHEAD = 2

Key = Tuple[object, ...]
Parts = Tuple[Optional[bytes], ...]  # a batch and its samples, pickled


@dataclass
class _Window:
    events: dict[tuple[int, Key], bytes]  # by micro-batch and key
    batches: dict[Key, list[Parts | None]]
    micro: int
    is_split: bool = False  # other ranks than the first have weights to give


def _merged(peers: list[_Window]) -> _Window:
    """Make one window of those of the ranks that work on one batch. The first that has an event speaks for all."""
    events = {key: each for window in peers[::-1] for key, each in window.events.items()}
    batches = {source: each for window in peers[::-1] for source, each in window.batches.items()}
    return _Window(events, batches, peers[0].micro)


def _dump_one_by_one(weights: Iterable[object], file: BinaryIO) -> None:
    for named in weights:
        file.write(pickled(named) or b"")


class Tape:
    """The tape of a process that neither records nor replays."""

    recording = False
    replaying = False
    overflowed = False

    def __init__(self, split: Split | None = None) -> None:
        self.split = split or Split()
        # A stage's forward and backward passes take turns in another way than one device's, so only their order counts.
        self.by_micro = self.split.layout.pipeline == 1
        self.window = 0  # optimizer steps so far
        self.micro = 0  # backward passes in this window
        self._counts: collections.Counter[Key] = collections.Counter()
        self._pauses = 0
        self._owner = threading.get_ident()
        os.register_at_fork(after_in_child=self.stop_listening)  # such as a loader's worker

    def stop_listening(self) -> None:
        self._pauses += 1
        self.replaying = False

    def start_listening(self, rank: int) -> None:
        """Undo `stop_listening`, in a process that has turned out to be a rank."""
        self._rank, self._pauses, self._owner = rank, 0, threading.get_ident()
        self.replaying = type(self).replaying

    @property
    def listening(self) -> bool:
        return not self._pauses

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what happens inside: it is the recorder's own work, or no part of the gradient."""
        counts = int(threading.get_ident() == self._owner)
        self._pauses += counts
        try:
            yield
        finally:
            self._pauses -= counts

    def key(self, *parts: object) -> Key:
        self._counts[parts] += 1
        return (*parts, self._counts[parts])

    def put(self, key: Key, value: object) -> None:
        """Record a copy of `value`."""

    def get(self, key: Key) -> list[Any]:
        """Return what each replayed rank recorded under this key, leaving out those that recorded nothing."""
        return []

    def get_of_peers(self, key: Key) -> list[list[Any]]:
        """Return the same with, for each of those ranks, what all that work on its batch recorded."""
        return []

    def put_for_step(self, key: Key, value: object) -> None:
        """Record what belongs to the step as a whole, however its micro-batches are dealt."""

    def get_for_step(self, key: Key) -> list[Any]:
        return []

    def align_randomness(self, place: str) -> None:
        """Put the global generators of a replay where those of its first rank stood."""

    def next_micro(self) -> None:
        self.micro += 1
        if self.by_micro:
            self._counts.clear()

    def next_window(self) -> None:
        self.window += 1
        self.micro = 0
        self._counts.clear()


class Writer(Tape):
    def __init__(self, folder: Path, rank: int, channel: Channel, split: Split | None = None) -> None:
        super().__init__(split)
        self.recording = True
        self.is_split = False
        self._folder, self._rank, self._channel = folder, rank, channel
        self._events: dict[tuple[int, Key], bytes] = {}
        self._batches: dict[Key, list[Parts | None]] = {}
        self._bytes = 0

    def _has_room(self, size: int) -> bool:
        fits = self._bytes + size <= WINDOW_MAX_BYTES
        self._bytes += size * fits
        self.overflowed |= not fits
        return fits

    def put(self, key: Key, value: object) -> None:
        with self.paused():
            content = pickled(value)
        if content is not None and self._has_room(len(content)):
            self._events[self.micro * self.by_micro, key] = content

    def put_for_step(self, key: Key, value: object) -> None:
        content = pickled(value)
        if content is not None:
            self._events[-1, key] = content

    def put_batch(self, source: Key, parts: Parts | None) -> None:
        """Add a loader's batch, or None for the end of its epoch."""
        if self._has_room(sum(len(part or b"") for part in parts or ())):
            self._batches.setdefault(source, []).append(parts)

    def forget_batches(self, source: Key) -> None:
        self._bytes -= sum(len(part or b"") for parts in self._batches.pop(source, []) for part in parts or ())

    def align_randomness(self, place: str) -> None:
        if self.recording:
            self.put(self.key("randomness", place), random_state())

    def _publish(self, name: str, content: Any, save: Any) -> None:
        """Write this window's file, once there is room. kvproof closes the tape when no replay is left."""
        closed, stale = self._folder / "closed", self._folder / f"{self.window - _WINDOWS_AHEAD}.{name}"
        self._channel.wait_until(lambda: closed.exists() or not stale.exists())
        self.recording = self.recording and not closed.exists()
        if self.recording:
            draft = self._folder / f"draft.{name}"
            with draft.open("wb") as file:
                save(content, file)
            draft.rename(self._folder / f"{self.window}.{name}")

    def put_weights(self, weights: Iterable[tuple[str, Tensor, Shard | None]]) -> None:
        self._publish(f"weights{self._rank}", weights, _dump_one_by_one)

    def next_window(self) -> None:
        window = _Window(self._events, self._batches, self.micro, self.is_split)
        self._publish(f"rank{self._rank}", window, pickle.dump)
        self._events, self._batches, self._bytes = {}, {}, 0
        super().next_window()


@dataclass(frozen=True)
class Dealing:
    """Which of the ranks' micro-batches make up each one of a replay."""

    share: int  # how many
    by_rank: bool = False  # all of one rank's come before the next one's, as when a joined batch is cut up


class Reader(Tape):
    """Gives each micro-batch of the replay its share of the ranks' micro-batches.

    That is one from each rank, unless the script accumulates over more micro-batches on one device, or cuts its batch.
    """

    replaying = True

    def __init__(
        self, folder: Path, ranks: list[int], baseline_micro_batches: int, channel: Channel, split: Split | None = None
    ) -> None:
        super().__init__(split)
        self._folder, self.ranks, self._channel = folder, ranks, channel
        self._baseline_micro_batches = baseline_micro_batches
        self._loaded = -1
        self._windows: list[_Window] = []  # one for each of `ranks`
        self._by_rank: dict[int, _Window] = {}  # of those, of their peers, and of all that hold a part of the model
        self._queues: dict[Key, collections.deque[list[Parts]]] = {}
        self._share = len(ranks)  # of the loader's batches
        self._aligned: object = None  # the state to which the generators were last set
        self._drew = False  # before that
        self._cuts = False  # the script makes several backward passes from one batch
        self.dealing = Dealing(self._share)

    def _load(self) -> list[_Window]:
        if self._loaded != self.window:
            self._by_rank = {rank: self._read(rank) for rank in self.ranks}
            if self.joins_shards:
                others = (rank for rank in range(self.split.layout.devices) if rank not in self.ranks)
                self._by_rank.update({rank: self._read(rank) for rank in others})
            self._windows = [_merged([self._by_rank[peer] for peer in self.split.peers(rank)]) for rank in self.ranks]
            self._loaded = self.window
            if self.window == 0 and self.by_micro:
                self._choose_share(self._windows[0])
            self.dealing = Dealing(self._share)
            self._queue_batches()
        return self._windows

    @property
    def joins_shards(self) -> bool:
        return self.split.computes_apart or any(window.is_split for window in self._by_rank.values())

    def _read(self, rank: int) -> _Window:
        path = self._folder / f"{self.window}.rank{rank}"
        self._channel.wait_until(path.exists)
        window: _Window = pickle.loads(path.read_bytes())
        return window

    def _choose_share(self, first: _Window) -> None:
        fetched = [sum(parts is not None for parts in batches) for batches in first.batches.values()]
        self._cuts = 0 < max(fetched, default=0) < first.micro
        total, baseline = first.micro * len(self.ranks), self._baseline_micro_batches
        if not self._cuts and baseline > first.micro > 0 and total % baseline == 0:
            self._share = total // baseline

    def _queue_batches(self) -> None:
        for source in {source for window in self._windows for source in window.batches}:
            columns = [window.batches.get(source, []) for window in self._windows]
            queue = self._queues.setdefault(source, collections.deque())
            for position in range(max(map(len, columns))):
                row = [column[position] for column in columns if position < len(column)]
                present = [parts for parts in row if parts is not None]
                groups = [present[start : start + self._share] for start in range(0, len(present), self._share)]
                queue.extend(groups or [[]])

    def dealings(self) -> list[Dealing]:
        """List the ways in which this window may be dealt, the usual one first."""
        self._load()
        shares = range(1, len(self.ranks) + 1) if self._cuts and len(self.ranks) > 1 else ()
        return [Dealing(self._share), *(Dealing(share, by_rank=True) for share in shares)]

    @property
    def dealt(self) -> int:
        """How many batches the replay's loader gives for each one of a rank."""
        self._load()
        return len(self.ranks) // self._share

    @property
    def has_batches(self) -> bool:
        """Whether a loader has fed the ranks."""
        self._load()
        return bool(self._queues)

    @property
    def micro_expected(self) -> int:
        return max(window.micro for window in self._load()) * len(self.ranks) // self.dealing.share

    def _dealt(self) -> list[tuple[int, int]]:
        """List the micro-batches that make up this one, each with its position among the replayed ranks."""
        windows, share, own = self._load(), self.dealing.share, self.micro * self.by_micro
        places = range(own * share, (own + 1) * share)
        if self.dealing.by_rank:
            dealt = [divmod(place, max(1, windows[0].micro))[::-1] for place in places]
        else:
            dealt = [divmod(place, len(windows)) for place in places]
        return [(micro, rank) for micro, rank in dealt if rank < len(windows)]

    def _unpickled(self, found: Iterable[bytes | None]) -> list[Any]:
        with self.paused():
            return [pickle.loads(content) for content in found if content is not None]

    def get(self, key: Key) -> list[Any]:
        dealt = self._dealt() if self.replaying else []
        return self._unpickled(self._windows[rank].events.get((micro, key)) for micro, rank in dealt)

    def get_of_peers(self, key: Key) -> list[list[Any]]:
        found = (
            self._unpickled(self._by_rank[peer].events.get((micro, key)) for peer in self.split.peers(self.ranks[rank]))
            for micro, rank in (self._dealt() if self.replaying else [])
        )
        return [peers for peers in found if peers]

    def get_for_step(self, key: Key) -> list[Any]:
        self._load()
        return self._unpickled(self._by_rank[rank].events.get((-1, key)) for rank in sorted(self._by_rank))

    def get_batches(self, source: Key) -> list[Parts] | None:
        """Return the next batches to join: none at the end of an epoch, and None where nothing was recorded."""
        self._aligned, self._drew = None, False
        self._load()
        queue = self._queues.get(source)
        return queue.popleft() if queue else None

    def get_weights(self) -> Iterator[tuple[str, Tensor, Shard | None]]:
        """Yield the ranks' weights one at a time, rank 0's last, so that no second copy of the model is in memory."""
        self._load()
        for rank in sorted({0, *self._by_rank}, reverse=True):
            path = self._folder / f"{self.window}.weights{rank}"
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                while file.peek(1):
                    yield pickle.load(file)

    def align_randomness(self, place: str) -> None:
        for state in self.get(self.key("randomness", place))[:1]:
            with self.paused():
                self._drew = self.has_foreign_draws
                set_random_state(state)
                self._aligned = foreign_random_state()

    @property
    def has_foreign_draws(self) -> bool:
        """Whether Python or numpy has drawn since this micro-batch began."""
        return self._drew or self._aligned not in (None, foreign_random_state())

    def next_micro(self) -> None:
        self._aligned, self._drew = None, False
        super().next_micro()

    def next_window(self) -> None:
        self._load()
        super().next_window()
