"""What a first run of the ranks shows of how they work together: what each holds, reads and exchanges."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, takewhile

from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.guest.protocol.events import Backward, Collective, Forward
from kvproof.guest.protocol.shards import Holding, Holdings
from kvproof.guest.protocol.state import StateSeen
from kvproof.script.recording import Step, Trace


class NotUnderstood(Exception):
    """Its text names the construct."""


@dataclass(frozen=True, order=True)
class Axis:
    """Groups of `length` ranks that lie `stride` apart, as those along one axis of a grid do."""

    stride: int
    length: int

    def index(self, rank: int) -> int:
        return rank // self.stride % self.length

    def group(self, rank: int) -> list[int]:
        first = rank - self.index(rank) * self.stride
        return list(range(first, first + self.length * self.stride, self.stride))

    def crosses(self, other: "Axis") -> bool:
        """Say whether both can be axes of one grid."""
        low, high = sorted((self, other))
        return 1 in (low.length, high.length) or high.stride % (low.stride * low.length) == 0


ALONE = Axis(1, 1)


def weights_of(trace: Trace) -> list[Holding]:
    return [each for event in trace.of(Holdings)[:1] for each in event.tensors if each.kind != "buffer"]


def content_of(held: list[list[Holding]], rank: int, own: Holding) -> int:
    """Return the sum of a tensor's hashes. A DTensor's is spread over its mesh."""
    parts = {each.shard: each.content for peer in own.mesh or [rank] for each in held[peer] if each.name == own.name}
    return sum(parts.values()) % 2**62 if own.shard else own.content


def fed_calls(step: Step) -> list[Forward]:
    """List the calls that take in the step's data: those at the line of the first, with inputs of its kind."""
    calls = [call for call in step.of(Forward) if call.training and call.shape]
    return [call for call in calls if (call.site, len(call.shape)) == (calls[0].site, len(calls[0].shape))]


def inputs_of(trace: Trace, steps: int) -> list[tuple[int, ...]]:
    return [(call.content, *call.rows) for step in trace.steps[:steps] for call in fed_calls(step)]


def batches_of(trace: Trace, steps: int) -> list[int]:
    passes = {(use.site, use.loader, use.epoch) for use in trace.of(LoaderUse) if use.training}
    served = (batch for step in trace.steps[:steps] for batch in step.of(LoaderBatch))
    return [batch.digest for batch in served if (batch.site, batch.loader, batch.epoch) in passes]


def is_sum(event: Collective) -> bool:
    return "reduce" in event.name


def is_dispatch(event: Collective) -> bool:
    return "alltoall" in event.name.replace("_", "")


class Survey:
    def __init__(self, baseline: Trace, ranks: list[Trace]) -> None:
        self.baseline, self.ranks, self.devices = baseline, ranks, len(ranks)
        self.steps = min(len(rank.steps) for rank in ranks)
        self.whole, self.held = weights_of(baseline), list(map(weights_of, ranks))

    @cached_property
    def axes(self) -> list[Axis]:
        """Every axis that a grid of these ranks can have."""
        counts = range(1, self.devices + 1)
        return [Axis(each, length) for each in counts for length in counts[1:] if self.devices % (each * length) == 0]

    def axis_of(self, group: list[int]) -> Axis:
        for axis in self.axes:
            if axis.group(group[0]) == sorted(group):
                return axis
        raise NotUnderstood(f"the group of ranks {', '.join(map(str, group))} is no axis of a grid")

    @cached_property
    def _forward(self) -> list[list[Collective]]:
        """By rank: its collectives from the first batch or call of a model to the first backward pass."""
        found = []
        for rank in self.ranks:
            events = rank.steps[0].events
            end = next((at for at, event in enumerate(events) if isinstance(event, Backward)), len(events))
            start = next((at for at, event in enumerate(events) if isinstance(event, LoaderBatch | StateSeen)), 0)
            calls = (event for event in events[start:end] if isinstance(event, Collective) and len(event.group) > 1)
            found.append(
                [each for each in calls if each.inside != "backward" and each.name not in ("barrier", "broadcast")]
            )
        return found

    def _gathers_a_weight(self, rank: int, event: Collective) -> bool:
        return "gather" in event.name and any(event.content == each.content != 0 for each in self.held[rank])

    def exchanges(self, axis: Axis) -> list[Collective]:
        """List the forward pass's collectives of activations along an axis, on the first rank that makes any."""
        for rank, events in enumerate(self._forward):
            group = axis.group(rank)
            found = [
                event
                for event in events
                if (sorted(event.group) == group if event.peer is None else event.peer in group and event.inside)
                and "float" in event.dtype
                and len(event.shape) > 1  # FSDP's weights and batch statistics travel flat
                and not self._gathers_a_weight(rank, event)
            ]
            if found:
                return found
        return []

    def first_contents(self, axis: Axis) -> set[int]:
        """Return what the ranks of the first group that exchanges activations put into their first exchange."""
        site = self.exchanges(axis)[0].site
        firsts = [
            next((each.content for each in events if each.site == site and each.content), 0) for events in self._forward
        ]
        return {firsts[rank] for rank in axis.group(next((at for at, each in enumerate(firsts) if each), 0))}

    def takes_in_data(self, axis: Axis) -> bool:
        """Say whether the ranks gather or deal out something of their batches, before they first sum activations."""
        events = [
            each for each in self._forward[0] if sorted(each.group) == axis.group(0) and math.prod(each.shape) > 1
        ]
        sums = [at for at, each in enumerate(events) if is_sum(each) and each in self.exchanges(axis)]
        return not all(is_sum(each) or self._gathers_a_weight(0, each) for each in events[: min(sums, default=None)])

    def pools_batches(self, axis: Axis) -> bool:
        """Say whether the ranks each load a batch, and gather those before they call their model."""
        events = takewhile(lambda each: not isinstance(each, StateSeen), self.ranks[0].steps[0].events)
        loaded = dropwhile(lambda each: not isinstance(each, LoaderBatch), events)
        gathers = (each for each in loaded if isinstance(each, Collective) and "gather" in each.name)
        return any(sorted(each.group) == axis.group(0) for each in gathers) and not self.has_same_batches(axis)

    def gathers_weights(self, axis: Axis) -> bool:
        events = (each for each in self._forward[0] if sorted(each.group) == axis.group(0))
        return any(self._gathers_a_weight(0, each) for each in events)

    @cached_property
    def chain(self) -> Axis:
        """The axis along which ranks send each other activations from outside their models, as stages do."""
        linked = {0}
        links = [
            {rank, event.peer}
            for rank, events in enumerate(self._forward)
            for event in events
            if event.peer is not None and not event.inside and "float" in event.dtype and not event.of_gradients
            if math.prod(event.shape) > 1
        ]
        for _ in self.ranks:
            linked = linked.union(*(pair for pair in links if pair & linked))
        if self._are_copies(sorted(linked)):
            return ALONE
        return next((axis for axis in self.axes if axis.group(0) == sorted(linked)), ALONE)

    def _are_copies(self, ranks: list[int]) -> bool:
        """Say whether ranks each take a loss with the same weights, as those that pass features round for one do."""
        used = [[(each.name, each.content) for each in self.held[rank] if each.used] for rank in ranks]
        losses = (any(each.loss is not None for each in self.ranks[rank].steps[0].micro_batches) for rank in ranks)
        return all(each == used[0] for each in used) and all(losses)

    def has_same_inputs(self, axis: Axis) -> bool:
        inputs = [inputs_of(self.ranks[rank], self.steps) for rank in axis.group(0)]
        return all(each == inputs[0] for each in inputs)

    def has_same_batches(self, axis: Axis) -> bool:
        batches = [batches_of(self.ranks[rank], self.steps) for rank in axis.group(0)]
        return bool(batches[0]) and all(each == batches[0] for each in batches)

    def slices_its_samples(self, axis: Axis) -> bool:
        """Say whether the ranks' inputs are one device's cut along a later dimension, as sequences are."""
        if not self.baseline.steps:
            return False
        calls = [fed_calls(trace.steps[0]) for trace in (self.baseline, *(self.ranks[each] for each in axis.group(0)))]
        if not all(calls) or len({len(each[0].shape) for each in calls}) > 1:
            return False
        leading, *sizes = zip(*(each[0].shape for each in calls), strict=True)
        served = {batch.size for batch in self.ranks[0].steps[0].of(LoaderBatch)}
        if len(set(leading)) == 1 and leading[1] not in served and not self.has_same_batches(axis):
            sizes = [each for each in sizes if each[1] not in served]  # time comes first, and this is the batch
        # The targets may be the inputs shifted by one, and the parts may be padded to one size.
        return any(max(parts) < whole and abs(sum(parts) - whole) <= 2 * len(parts) for whole, *parts in sizes)
