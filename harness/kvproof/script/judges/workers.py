"""The workers of one loader serve different parts of a stream. This is a mistake on one device too."""

from collections.abc import Iterator
from itertools import combinations, groupby

from kvproof.guest.protocol.epochs import Epoch, Tally
from kvproof.script.judges import tallies
from kvproof.script.judges.finding import Finding, place

_FEWEST_KINDS = 8  # of samples, for two workers to serve them in one order by more than chance
_FEWEST_CHANGES = 16  # of a field's value, for the same to be said of that field
_SPLIT = "each worker runs its own copy of the dataset: split the stream by get_worker_info().id as well as by rank"


def _start_alike(one: Tally, other: Tally) -> bool:
    length = min(len(one.head), len(other.head))
    kinds = len(set(one.head[:length]))
    return one.head[:length] == other.head[:length] and (kinds >= _FEWEST_KINDS or kinds == length > 2)


def _share_a_field(one: list[list[int]], other: list[list[int]]) -> bool:
    """Labels that go round in a cycle are alike in different parts of a stream too."""
    for own, others in zip(one, other, strict=False):
        rows = own[: len(others)]
        changes = [value for value, _ in groupby(rows)]
        cycles = any(changes[period:] == changes[:-period] for period in range(1, len(changes) * 3 // 4))
        if rows == others[: len(rows)] and len(changes) >= _FEWEST_CHANGES and not cycles:
            return True
    return False


def judge(part: Epoch) -> Iterator[Finding]:
    """Judge one rank's epoch."""
    where, served = place(f"epoch {part.number}", part.site), sum(tally.count for tally in part.workers)
    if len(part.workers) < 2:
        return
    repeats = tallies.repeats(part.workers) << tallies.coarsest(*part.workers)
    seen = f"{repeats} repeats among {served} samples of one rank"
    for (first, one), (second, other) in combinations(enumerate(part.workers), 2):
        if _start_alike(one, other):
            message = f"loader workers {first} and {second} serve the same samples in the same order"
            yield Finding("fail", "samples-repeated", message, where, seen, "each once", _SPLIT)
            return
    pairs, explained = tallies.shared_pairs(part.workers, max(part.workers, key=lambda tally: tally.count))
    if pairs > explained + part.largest_batch:
        # Workers that go through an endless stream, each in an order of its own, serve all samples equally often.
        message = "samples are served by more than one of a loader's workers"
        yield Finding(
            "fail" if part.complete else "warn", "samples-repeated", message, where, seen, "each once", _SPLIT
        )
    elif any(_share_a_field(*pair) for pair in combinations(part.worker_fields, 2)):
        message = "a loader's workers seem to serve the same samples, and each to augment them in its own way"
        seen = "one field, such as the labels, comes in the same order from two workers"
        yield Finding("warn", "samples-repeated", message, where, seen, "each sample once", _SPLIT)
