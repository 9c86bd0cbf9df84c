"""A library's own collectives as a store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvproof.guest.drivers.torch.collectives import Collectives

if TYPE_CHECKING:
    from kvproof.guest.protocol.store_scenario import Key


class LibraryStore(Collectives):
    """The library is handed copies, since some work in place."""

    def reduced(self, tensor: Any, reduction: str) -> Any:
        """Return the "sum" or the "mean" over the ranks."""
        raise NotImplementedError

    def from_first(self, tensor: Any) -> Any:
        """Return rank 0's tensor."""
        raise NotImplementedError

    def _reduce(self, keys: list[Key], values: list[list[Any]], reduction: str) -> None:
        for key, (value,) in zip(keys, values):
            self._values[key] = self.reduced(value.to(self._device, copy=True), reduction)

    def init(self, keys: list[Key], values: list[Any]) -> None:
        for key, value in zip(keys, values):
            self._values[key] = self.from_first(value.to(self._device, copy=True))

    def push(self, keys: list[Key], values: list[list[Any]]) -> None:
        self._reduce(keys, values, "sum")

    def pushpull(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._reduce(keys, values, "sum")
        self.pull(keys, outs)

    def average(self, keys: list[Key], values: list[list[Any]], outs: list[list[Any]]) -> None:
        self._reduce(keys, values, "mean")
        self.pull(keys, outs)
