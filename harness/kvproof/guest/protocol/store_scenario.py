"""A store scenario: each rank's calls on one store, over named buffers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from kvproof.guest.protocol.operations import ArraySpec, BaseScenario, Delay, Die, Meet, Operation, Optimizer

if sys.version_info >= (3, 10):
    from typing import Literal

    from kvproof.guest.protocol.operations import Index

    Key = int | str
    Verb = Literal["init", "broadcast", "push", "pull", "pushpull", "average", "row_sparse_pull"]


@dataclass(frozen=True)
class Create(Operation):
    """Make a new buffer on one of this rank's devices, or on the host (None)."""

    op = "create"
    buffer: str
    recipe: ArraySpec
    device: Index | None = None


@dataclass(frozen=True)
class Overwrite(Operation):
    """Wait for queued work, then write into a dense buffer in place."""

    op = "overwrite"
    buffer: str
    recipe: ArraySpec


@dataclass(frozen=True)
class Read(Operation):
    """Observe a buffer."""

    op = "read"
    buffer: str


@dataclass(frozen=True)
class Call(Operation):
    """One call of a verb. `values` and `outs` each hold a list of buffers for every key, or nothing.

    `average` is a `pushpull` that asks for the mean. A call marked `refused` must raise and change nothing.
    """

    op = "call"
    verb: Verb
    keys: Sequence[Key]
    values: Sequence[Sequence[str]] = ()
    outs: Sequence[Sequence[str]] = ()
    rows: Sequence[Index] = ()
    refused: str = ""  # why


@dataclass(frozen=True)
class SetOptimizer(Operation):
    op = "set_optimizer"
    optimizer: Optimizer


@dataclass(frozen=True)
class SetUpdater(Operation):
    """Install an updater that adds the sum to the stored value, and notes the devices of both."""

    op = "set_updater"


@dataclass(frozen=True)
class Compress(Operation):
    """Turn on 2-bit compression."""

    op = "compress"
    threshold: float


@dataclass(frozen=True)
class Barrier(Operation):
    """The store's own barrier. No rank may leave it before the last has entered."""

    op = "barrier"


@dataclass(frozen=True)
class Wait(Operation):
    """Wait for this rank's queued work."""

    op = "wait"


@dataclass(frozen=True)
class Duplicate(Operation):
    """From here on, this rank sends each message twice."""

    op = "duplicate"


if sys.version_info >= (3, 10):
    StoreOperation = (
        Create
        | Overwrite
        | Read
        | Call
        | SetOptimizer
        | SetUpdater
        | Compress
        | Barrier
        | Wait
        | Duplicate
        | Meet
        | Delay
        | Die
    )


@dataclass(frozen=True)
class StoreScenario(BaseScenario):
    kind = "store"
    ranks: Sequence[Sequence[StoreOperation]]
