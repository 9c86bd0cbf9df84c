"""Counts the repeats among tallies of samples, in memory that does not grow with the samples."""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from kvproof.guest.protocol.epochs import Tally

_MARGIN = 2  # on the number of equal samples that the data itself explains
_UNSEEN_PAIRS = 5  # a draw that holds no equal samples is at odds with a mean of more: e**-5 is under 1%


def coarsest(*tallies: Tally) -> int:
    """Return the level at which all the tallies kept the same samples: one in 2**level."""
    return max(tally.level for tally in tallies)


def kept(tally: Tally, level: int) -> Counter[int]:
    return Counter({key: times for key, times in tally.kept.items() if not key % (1 << level)})


def _marked_once(tallies: Sequence[Tally]) -> int:
    union = 0
    for tally in tallies:
        union |= int.from_bytes(zlib.decompress(tally.bits), "little") if tally.marked else 0
    return union.bit_count()


def repeats(tallies: Sequence[Tally], *, in_the_data: Tally | None = None) -> int:
    """Count the samples that come more than once, or more often than `in_the_data`.

    Each is a real repeat. Above level 0, only one in 2**level is seen.
    """
    in_the_data = in_the_data or Tally()
    level = coarsest(*tallies, in_the_data)
    served: Counter[int] = Counter()
    for tally in tallies:
        served.update(kept(tally, level))
    natural = in_the_data.kept
    again = sum(max(0, times - natural.get(key, 1)) for key, times in served.items())
    return again + sum(tally.marked for tally in tallies) - _marked_once(tallies)


def _equal_pairs(counts: Counter[int]) -> int:
    times = np.fromiter(counts.values(), dtype=np.int64)
    return int((times * (times - 1) // 2).sum())


def shared_pairs(ranks: Sequence[Tally], baseline: Tally) -> tuple[int, float]:
    """For partial readings: count the pairs of equal samples on two ranks, and how many the data itself may explain.

    Equal samples within one device's reading show how common they are in the data.
    """
    level = coarsest(*ranks, baseline)
    everyone: Counter[int] = Counter()
    within = 0
    for tally in ranks:
        everyone.update(own := kept(tally, level))
        within += _equal_pairs(own)
    chances = sum(one.count * other.count for one, other in combinations(ranks, 2))
    baseline_chances = max(1, baseline.count * (baseline.count - 1) // 2)
    natural = (_equal_pairs(kept(baseline, level)) + _UNSEEN_PAIRS) * chances / baseline_chances
    return _equal_pairs(everyone) - within, _MARGIN * natural
