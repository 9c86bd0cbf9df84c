"""A summary of any number of samples, in bounded memory, from which repeats and order can be judged."""

from __future__ import annotations

import array
import hashlib
import zlib
from collections.abc import Iterable

from kvproof.guest.protocol import epochs

MOST_BITS = 1 << 28  # 32 MiB
MOST_KEPT = 1 << 18
_HEAD = 1024
_WORD = (1 << 64) - 1


def _mixed(value: int) -> int:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014): one to one, and with evenly spread low bits."""
    value = (value + 0x9E3779B97F4A7C15) & _WORD
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _WORD
    return value ^ value >> 31


class Tally:
    """Counts whole numbers and hashes their order.

    Those below `size` get a bit each, which is exact. The others are counted one by one until there are too many,
    and from then on only those whose hash ends in `level` zero bits (Gibbons's distinct sampling, 2001). Every
    process keeps the same ones, so a repeat among them is a real repeat.
    """

    def __init__(self, size: int = 0) -> None:
        self.count = 0
        self._size = size if size <= MOST_BITS else 0
        self._bits = bytearray((self._size + 7) // 8)
        self._marked = 0
        self._kept: dict[int, int] = {}
        self._level = 0
        self._sequence = hashlib.blake2b(digest_size=7)
        self._head: list[int] = []

    def add(self, values: Iterable[int]) -> None:
        numbers = array.array("q", values)
        self.add_to_order(numbers)
        bits, size, outside = self._bits, self._size, 0
        for number in numbers:
            if 0 <= number < size:
                bits[number >> 3] |= 1 << (number & 7)
            else:
                outside += 1
                self._keep(_mixed(number))
        self._marked += len(numbers) - outside

    def add_to_order(self, numbers: array.array[int]) -> None:
        """Count the numbers and note their order, which is much faster than telling them apart."""
        self.count += len(numbers)
        self._sequence.update(numbers)
        self._head += numbers[: _HEAD - len(self._head)]

    def _keep(self, mixed: int) -> None:
        if not mixed % (1 << self._level):
            self._kept[mixed] = self._kept.get(mixed, 0) + 1
            if len(self._kept) > MOST_KEPT:
                self._level += 1
                self._kept = {key: times for key, times in self._kept.items() if not key % (1 << self._level)}

    def report(self) -> epochs.Tally:
        return epochs.Tally(
            count=self.count,
            sequence=self._sequence.hexdigest(),
            head=list(self._head),
            marked=self._marked,
            bits=zlib.compress(self._bits, 1) if self._marked else b"",
            hashes=list(self._kept),
            times=list(self._kept.values()),
            level=self._level,
        )
