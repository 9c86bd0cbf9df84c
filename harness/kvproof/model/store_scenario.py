"""A store scenario: each rank's calls on one store, over named buffers."""

from typing import Literal

from kvproof.model.operations import Data, Delay, Die, Index, Meet, Operation, Optimizer, Recipe

Key = int | str
Verb = Literal["init", "broadcast", "push", "pull", "pushpull", "average", "row_sparse_pull"]


class Create(Operation, frozen=True, tag="create"):
    """Make a new buffer on one of this rank's devices, or on the host (None)."""

    buffer: str
    recipe: Recipe
    device: Index | None = None


class Overwrite(Operation, frozen=True, tag="overwrite"):
    """Wait for queued work, then write into a dense buffer in place."""

    buffer: str
    recipe: Recipe


class Read(Operation, frozen=True, tag="read"):
    """Observe a buffer."""

    buffer: str


class Call(Operation, frozen=True, tag="call"):
    """One call of a verb. `values` and `outs` each hold a list of buffers for every key, or nothing.

    `average` is a `pushpull` that asks for the mean. A call marked `refused` must raise and change nothing.
    """

    verb: Verb
    keys: tuple[Key, ...]
    values: tuple[tuple[str, ...], ...] = ()
    outs: tuple[tuple[str, ...], ...] = ()
    rows: tuple[Index, ...] = ()
    refused: str = ""  # why


class SetOptimizer(Operation, frozen=True, tag="set_optimizer"):
    optimizer: Optimizer


class SetUpdater(Operation, frozen=True, tag="set_updater"):
    """Install an updater that adds the sum to the stored value, and notes the devices of both."""


class Compress(Operation, frozen=True, tag="compress"):
    """Turn on 2-bit compression."""

    threshold: float


class Barrier(Operation, frozen=True, tag="barrier"):
    """The store's own barrier. No rank may leave it before the last has entered."""


class Wait(Operation, frozen=True, tag="wait"):
    """Wait for this rank's queued work."""


class Duplicate(Operation, frozen=True, tag="duplicate"):
    """From here on, this rank sends each message twice."""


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


class StoreScenario(Data, frozen=True, tag_field="kind", tag="store"):
    ranks: tuple[tuple[StoreOperation, ...], ...]
