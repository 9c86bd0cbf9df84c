"""What a script's loaders hold."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Routine


@dataclass
class LoaderBatch(Routine):
    """A DataLoader has served a batch, which a library or a thread may hold back for some steps."""

    site: str  # where the script began the pass over it
    loader: int = 0  # counted by their datasets, at that site
    epoch: int = 1  # counted by the passes over that dataset, at that site
    size: int = 0  # 1 where the dataset makes the batches itself
    keys: list[int] = field(default_factory=list)  # in a long run: each sample's place in its dataset, or its digest
    digest: int = 0  # of its samples


@dataclass
class LoaderUse(Routine):
    """What a pass over a loader has turned out to feed. One that is only looked through has no use.

    A pass that was taken for evaluation may later turn out to train.
    """

    site: str
    loader: int = 0
    epoch: int = 1
    training: bool = True  # else evaluation: a batch was followed only by calls of a model that give no gradient


@dataclass
class Tally(Message):
    """Any number of indices or digests, summed up in bounded memory."""

    count: int = 0
    sequence: str = ""  # a digest of them all, in their order
    head: list[int] = field(default_factory=list)  # the first ones
    marked: int = 0  # how many went into `bits`
    bits: bytes = b""  # compressed: one for each index of the dataset
    hashes: list[int] = field(default_factory=list)  # of the others
    times: list[int] = field(default_factory=list)  # how often each of those came
    level: int = 0  # only those whose hash ends in so many zero bits were kept

    @property
    def kept(self) -> dict[int, int]:
        return dict(zip(self.hashes, self.times))


@dataclass
class Epoch(Message):
    """One pass over a training loader, listed without training."""

    site: str
    dataset: int = 0  # counted in the order of their first use
    number: int = 1
    trained_to_end: bool = False
    streams: bool = False  # an IterableDataset has no indices
    complete: bool = False  # listed to its end
    endless: bool = False  # `samples` is then the sampler's first pass over the dataset
    problem: str = ""  # the exception that ended the listing
    declared_length: int = 0
    batches: int = 0
    largest_batch: int = 0
    shuffles: bool = False
    has_set_epoch: bool = False
    fingerprint: int = 0  # equal where ranks hold one dataset; 0 if an index says nothing about its sample
    order: Tally = field(default_factory=Tally)  # as the sampler gave them
    samples: Tally = field(default_factory=Tally)  # the same, through any Subset
    readable: bool = False  # a sample is the same each time it is read
    unreadable: str = ""  # the exception of a dataset that could not be read outside its loader at all
    contents: Tally = field(default_factory=Tally)  # digests: a stream's first ones, or a random draw of a dataset's
    unread: str = ""  # the exception that ended the reading
    fields: list[int] = field(default_factory=list)  # of a stream: a digest of each tensor that varies at its start
    workers: list[Tally] = field(default_factory=list)  # of a stream's first epoch: `contents`, by loader worker
    worker_fields: list[list[list[int]]] = field(default_factory=list)  # by worker and tensor: its first rows' digests
    served: list[int] = field(default_factory=list)  # digests of those that were trained on

    @property
    def key(self) -> tuple[int, int]:
        return self.dataset, self.number

    @property
    def size(self) -> int:
        return self.contents.count if self.streams else self.samples.count
