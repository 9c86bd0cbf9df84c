"""Dividing a data set's indices among replicas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kvref import arguments
from kvref.errors import ArgumentError, CheckpointError
from kvref.sparse import Rows

_FORMAT = 1
_MOST = 2**32 - 1


class ShardSampler:
    """Gives one shard's indices. All shards follow one order, in which shard `i` takes every `num_shards`-th from `i`.

    Where the shards do not divide the samples, `remainder` decides: "pad" repeats the epoch's first samples, "drop"
    leaves out its last, and "uneven" lets some shards end one short. Iterating goes on from the last index given, to
    the end of the epoch; the next epoch then begins by itself, in a new order if `shuffle`.
    """

    def __init__(
        self,
        length: int,
        num_shards: int = 1,
        shard: int = 0,
        *,
        shuffle: bool = False,
        seed: int = 0,
        remainder: str = "pad",
    ) -> None:
        self.length = arguments.integer("length", length, most=_MOST)
        self.num_shards = arguments.integer("num_shards", num_shards, least=1, most=2**20)
        self.shard = arguments.integer("shard", shard, most=self.num_shards - 1)
        self.shuffle = arguments.flag("shuffle", shuffle)
        self.seed = arguments.integer("seed", seed, most=_MOST)
        self.remainder = arguments.choice("remainder", remainder, ("pad", "drop", "uneven"))
        self._epoch = 0
        self._seen = 0  # By all shards together, so that a saved position suits any number of them.

    @property
    def epoch(self) -> int:
        """The epoch that the next index belongs to."""
        return self._epoch

    @property
    def num_padded(self) -> int:
        """How many of this shard's last indices in this epoch are repeats, to be left out of metrics: 0 or 1."""
        places = self._places()
        return int(len(places) > 0 and places[-1] >= self.length)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the present one keeps the position."""
        epoch = arguments.integer("epoch", epoch, most=_MOST)
        if epoch != self._epoch:
            self._epoch, self._seen = epoch, 0

    def __len__(self) -> int:
        """Count the indices left to this shard in this epoch."""
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        order, places, next_epoch = self._order(self._epoch), self._places(), self._epoch + 1
        if not places:
            self.set_epoch(next_epoch)
        for place in places:
            self._seen += self.num_shards
            if place == places[-1]:
                self.set_epoch(next_epoch)
            yield int(order[place % self.length])

    def _order(self, epoch: int) -> Rows:
        if not self.shuffle:
            return np.arange(self.length)
        # numpy promises never to change RandomState's stream, so workers and later releases agree on the order.
        return np.random.RandomState([self.seed, epoch]).permutation(self.length)

    def _places(self) -> range:
        """Give the places in the epoch's order that are left to this shard."""
        over = (self.length - self._seen) % self.num_shards
        end = self.length + {"pad": -over % self.num_shards, "drop": -over, "uneven": 0}[self.remainder]
        return range(self._seen + self.shard, end, self.num_shards)

    def state_dict(self) -> dict[str, Any]:
        """Give the position as a JSON value. Take it between steps; with uneven shards, from shard 0."""
        return {"format": _FORMAT, **self._identity(), "epoch": self._epoch, "seen": self._seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any number of shards."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise CheckpointError(f"{state!r:.80} is not a sampler's state of format {_FORMAT}.")
        for name, own in self._identity().items():
            if state.get(name) != own:
                raise CheckpointError(f"The saved sampler has {name}={state.get(name)!r:.40}, and this one has {own}.")
        try:
            epoch = arguments.integer("epoch", state.get("epoch"), most=_MOST)
            self._epoch, self._seen = epoch, arguments.integer("seen", state.get("seen"), most=self.length)
        except ArgumentError as error:
            raise CheckpointError(f"The saved sampler's {error}") from None

    def _identity(self) -> dict[str, Any]:
        return {"length": self.length, "shuffle": self.shuffle, "seed": self.seed}
