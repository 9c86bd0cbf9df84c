"""Which part of one device's model each rank of a script holds."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvproof.guest.layout import Layout
from kvproof.guest.protocol import Message

_TAG_BYTES = 4  # a sketch itself is a number of float64s


@dataclass(frozen=True)
class Shard(Message):
    """Where a rank's tensor lies in the whole one. A range of a flattened tensor is a shard of the shape `[numel]`."""

    namespace = "script."

    shape: Sequence[int]  # of the whole
    runs: Sequence[Sequence[int]]  # by dimension, the indices in their order: start, stop, start, stop and so on
    summand: int = 0  # the whole is the sum of several ranks' tensors, and this is one of them
    summands: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "runs", tuple(map(tuple, self.runs)))

    def spans(self, dimension: int) -> list[range]:
        """An index beyond the whole's size stands for padding."""
        runs = self.runs[dimension]
        return [range(start, stop) for start, stop in zip(runs[::2], runs[1::2])]

    @property
    def elements(self) -> int:
        """Of the whole."""
        elements = 1
        for size in self.shape:
            elements *= size
        return elements


def runs_of(indices: Sequence[int]) -> list[int]:
    runs: list[int] = []
    for index in indices:
        if runs and runs[-1] == index:
            runs[-1] += 1
        else:
            runs += [index, index + 1]
    return runs


@dataclass
class ShardSeen(Message):
    """From now on, a sketch that is tagged with this number is of this shard."""

    number: int
    shard: Shard


def tagged(sketch: bytes, number: int) -> bytes:
    return sketch + number.to_bytes(_TAG_BYTES, "big")


def untagged(sketch: bytes) -> tuple[bytes, int | None]:
    """Return a sketch with its shard's number, or with None if it is of a whole tensor."""
    if len(sketch) % 8 == 0:
        return sketch, None
    return sketch[:-_TAG_BYTES], int.from_bytes(sketch[-_TAG_BYTES:], "big")


def nudge_signs(name: str, step: int) -> list[int]:
    """Return the direction in which a probe moves a weight at one step: a sign for each sum of its sketch."""
    bits = random.Random(f"{name} {step}").getrandbits(64)
    return [1 - 2 * (bits >> at & 1) for at in range(64)]


@dataclass
class Holding(Message):
    """One tensor of a trained model, as the first step found it."""

    namespace = "script."

    name: str
    shape: list[int]  # a DTensor's as a whole
    kind: str = "trained"  # or "frozen", "buffer"
    alias_of: str = ""  # the first name of a tied weight
    known_as: str = ""  # the name under which the process looks for its place
    shard: Shard | None = None  # if the tensor itself says that it is one
    mesh: list[int] = field(default_factory=list)  # the ranks that hold it between them, likewise
    sharded_over: list[list[int]] = field(default_factory=list)  # the groups among those that hold different shards
    content: int = 0  # the sum of its elements' hashes; 0 if it was too large to read
    slices: list[bytes] = field(default_factory=list)  # by dimension: that sum for each index, in 8 bytes
    constant: bool = False
    used: bool = True  # the first step computed with it
    optimized: bool = True
    has_gradient: bool = True
    in_model: bool = True
    after_sum: bool = False  # between the last matrix and its own first use, the ranks summed activations


@dataclass
class Holdings(Message):
    namespace = "script."

    tensors: list[Holding]  # in the order in which the models registered them
    computed_over: list[list[int]] = field(default_factory=list)  # groups over which a layer's DTensor was split


@dataclass(frozen=True)
class Place(Message):
    """What one of a rank's tensors is on one device."""

    namespace = "script."

    name: str
    shard: Shard | None = None  # None: all of it
    is_first: bool = True  # no lower rank holds the same


@dataclass(frozen=True)
class Split(Message):
    """How the ranks share out the work, as an earlier run of theirs has shown."""

    namespace = "script."

    layout: Layout = field(default_factory=Layout)
    # By rank and its own name, for a model that is split by hand. A tensor that is not listed has no part in training.
    places: list[dict[str, Place]] = field(default_factory=list)
    computes_apart: bool = False  # no rank computes all that one device does with its samples
    same_inputs: bool = True  # the ranks that share a batch call their models with the same data
    is_guess: bool = False  # the values did not show the places, which are one of the usual ones

    def peers(self, rank: int) -> list[int]:
        """Return the ranks that work on the same batch as this one, itself among them."""
        return self.layout.group(rank, "pipeline", "tensor", "context") if rank < self.layout.devices else [rank]

    @property
    def readers(self) -> list[int]:
        """The first rank of those that work on each batch."""
        return [rank for rank in range(self.layout.devices) if self.peers(rank)[0] == rank]
