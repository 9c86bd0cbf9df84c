"""Adds the sketches of the ranks' shards up to those of whole tensors, so that each rank's log is of a whole model.

A sketch is linear, and a shard's is taken by global index. A rank's whole is made of its own shard and of the others'
that it lacks, so ranks that should hold the same and do not end up with different wholes.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Clip, Sketches, Update
from kvproof.guest.protocol.life import Held
from kvproof.guest.protocol.script import Occurrence
from kvproof.guest.protocol.shards import Shard, ShardSeen, untagged
from kvproof.guest.protocol.updates import Stepped
from kvproof.script.recording import Trace

UNCOVERED = "uncovered"
_FIELDS: dict[type[Message], tuple[str, ...]] = {
    Update: ("gradient", "weights", "unused_weights", "state", "buffers"),
    Clip: ("gradient", "squares"),
    Stepped: ("before", "after", "inherited"),
    Held: ("weights", "optimizer"),
}

_Held = dict[str, dict[Shard | None, dict[int, bytes]]]  # by name, shard and rank


def _size(shard: Shard) -> int:
    """Leave the padding out."""
    sizes = enumerate(shard.shape)
    return math.prod(
        sum(len(range(span.start, min(span.stop, size))) for span in shard.spans(at)) for at, size in sizes
    )


def _overlap(one: Shard, other: Shard) -> bool:
    if (one.shape, one.summands) != (other.shape, other.summands):
        return True
    return one.summand == other.summand and all(
        any(a.start < b.stop and b.start < a.stop and a and b for a in one.spans(at) for b in other.spans(at))
        for at in range(len(one.shape))
    )


@functools.lru_cache(maxsize=4096)
def cover(first: Shard, shards: tuple[Shard, ...]) -> tuple[list[Shard], bool]:
    """Choose shards that do not overlap, beginning with this one. Say too whether they make up the whole."""
    chosen = [first]
    for shard in shards:
        if shard not in chosen and not any(_overlap(shard, each) for each in chosen):
            chosen.append(shard)
    return [each for each in shards if each in chosen], sum(map(_size, chosen)) == first.elements * first.summands


def _whole(held: dict[Shard | None, dict[int, bytes]], rank: int) -> tuple[bytes, bool]:
    own = next((shard for shard, holders in held.items() if rank in holders), next(iter(held)))
    turn = list(held[own]).index(rank) if rank in held[own] else 0

    def nearest(shard: Shard | None) -> bytes:
        return list(held[shard].values())[turn % len(held[shard])]

    if own is None:
        return nearest(None), True
    chosen, is_full = cover(own, tuple(filter(None, held)))
    return np.sum([np.frombuffer(nearest(shard)) for shard in chosen], axis=0).tobytes(), is_full


def _steps_of(trace: Trace) -> Iterator[tuple[int, Message]]:
    steps = 0
    for event in trace.log:
        yield event.index if isinstance(event, Stepped) else steps, event
        steps += isinstance(event, Update)


class _Assembly:
    def __init__(self, ranks: Sequence[Trace], *, lends: bool) -> None:
        self._lends, self._together = lends, min(len(rank.steps) for rank in ranks)
        self._held: dict[tuple[int, type, str], _Held] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
        self._stepped: dict[int, dict[str, None]] = defaultdict(dict)
        for number, rank in enumerate(ranks):
            shards = {event.number: event.shard for event in rank.of(ShardSeen)}
            for step, event in _steps_of(rank):
                for part in _FIELDS.get(type(event), ()):
                    for name, given in getattr(event, part).items():
                        sketch, tag = untagged(given)
                        shard = None if tag is None else shards[tag]
                        self._held[step, type(event), part][name][shard].setdefault(number, sketch)
                if isinstance(event, Stepped):
                    self._stepped[step] |= dict.fromkeys(event.held)

    def rebuilt(self, number: int, rank: Trace) -> Trace:
        trace = Trace()
        for step, event in _steps_of(rank):
            wholes: dict[str, object] = {}
            for part in _FIELDS.get(type(event), ()):
                wholes[part], lacking = self._sketches(number, step, event, part)
                if (
                    lacking
                    and isinstance(event, Update)
                    and part == "weights"
                    and step < self._together
                    and not trace.happened(UNCOVERED)
                ):
                    trace.add(Occurrence(UNCOVERED, step=step, detail=lacking[0]))
            if isinstance(event, Stepped):
                held = self._stepped[step] if self._lends else event.held
                wholes["held"] = [name for name in held if name in wholes["after"] and name in wholes["before"]]  # type: ignore[operator]
            trace.add(replace(event, **wholes) if wholes else event)  # type: ignore[type-var]
        return trace

    def _sketches(self, rank: int, step: int, event: Message, part: str) -> tuple[Sketches, list[str]]:
        """Return the wholes, and the names of those that have a gap. A shard with no gradient has one of zero."""
        held, own = self._held[step, type(event), part], getattr(event, part)
        sketches, lacking = {}, []
        for name in held if self._lends else own:
            sketch, is_full = _whole(held[name], rank)
            if not self._lends and untagged(own[name])[1] is None:
                sketches[name] = own[name]
            elif is_full or (isinstance(event, Update) and part == "gradient"):
                sketches[name] = sketch
            else:
                lacking.append(name)
        return sketches, lacking


def assembled(ranks: list[Trace], *, lends: bool) -> list[Trace]:
    """With `lends`, a rank also gets the tensors of which it holds nothing, as those of another stage."""
    if not (lends or any(rank.of(ShardSeen) for rank in ranks)):
        return ranks
    assembly = _Assembly(ranks, lends=lends)
    return [assembly.rebuilt(number, rank) for number, rank in enumerate(ranks)]
