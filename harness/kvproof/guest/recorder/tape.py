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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Optional, Tuple

from torch import Tensor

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


def _dump_one_by_one(weights: dict[str, Tensor], file: BinaryIO) -> None:
    for named in weights.items():
        file.write(pickled(named) or b"")


class Tape:
    """The tape of a process that neither records nor replays."""

    recording = False
    replaying = False
    overflowed = False

    def __init__(self) -> None:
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

    def put_for_step(self, key: Key, value: object) -> None:
        """Record what belongs to the step as a whole, however its micro-batches are dealt."""

    def get_for_step(self, key: Key) -> list[Any]:
        return []

    def align_randomness(self, place: str) -> None:
        """Put the global generators of a replay where those of its first rank stood."""

    def next_micro(self) -> None:
        self.micro += 1
        self._counts.clear()

    def next_window(self) -> None:
        self.window += 1
        self.micro = 0
        self._counts.clear()


class Writer(Tape):
    def __init__(self, folder: Path, rank: int, channel: Channel) -> None:
        super().__init__()
        self.recording = True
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
            self._events[self.micro, key] = content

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

    def put_weights(self, weights: dict[str, Tensor]) -> None:
        if self._rank == 0:
            self._publish("weights", weights, _dump_one_by_one)

    def next_window(self) -> None:
        window = _Window(self._events, self._batches, self.micro)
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

    def __init__(self, folder: Path, ranks: list[int], baseline_micro_batches: int, channel: Channel) -> None:
        super().__init__()
        self._folder, self.ranks, self._channel = folder, ranks, channel
        self._baseline_micro_batches = baseline_micro_batches
        self._loaded = -1
        self._windows: list[_Window] = []
        self._queues: dict[Key, collections.deque[list[Parts]]] = {}
        self._share = len(ranks)  # of the loader's batches
        self._aligned: object = None  # the state to which the generators were last set
        self._drew = False  # before that
        self._cuts = False  # the script makes several backward passes from one batch
        self.dealing = Dealing(self._share)

    def _load(self) -> list[_Window]:
        if self._loaded != self.window:
            paths = [self._folder / f"{self.window}.rank{rank}" for rank in self.ranks]
            self._channel.wait_until(lambda: all(path.exists() for path in paths))
            self._windows, self._loaded = [pickle.loads(path.read_bytes()) for path in paths], self.window
            if self.window == 0:
                self._choose_share(self._windows[0])
            self.dealing = Dealing(self._share)
            self._queue_batches()
        return self._windows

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

    def get(self, key: Key) -> list[Any]:
        if not self.replaying:
            return []
        windows, share = self._load(), self.dealing.share
        places = range(self.micro * share, (self.micro + 1) * share)
        if self.dealing.by_rank:
            dealt = [divmod(place, max(1, windows[0].micro))[::-1] for place in places]
        else:
            dealt = [divmod(place, len(windows)) for place in places]
        found = (windows[rank].events.get((micro, key)) for micro, rank in dealt if rank < len(windows))
        with self.paused():
            return [pickle.loads(content) for content in found if content is not None]

    def get_for_step(self, key: Key) -> list[Any]:
        return [pickle.loads(window.events[-1, key]) for window in self._load() if (-1, key) in window.events]

    def get_batches(self, source: Key) -> list[Parts] | None:
        """Return the next batches to join: none at the end of an epoch, and None where nothing was recorded."""
        self._aligned, self._drew = None, False
        self._load()
        queue = self._queues.get(source)
        return queue.popleft() if queue else None

    def get_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the ranks' weights one at a time, so that no second copy of the model is in memory."""
        self._load()
        with contextlib.suppress(FileNotFoundError), (self._folder / f"{self.window}.weights").open("rb") as file:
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
