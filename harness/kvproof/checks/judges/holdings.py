"""Puts together the parts of arrays that a layout's devices hold, and says who holds what."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvproof.checks.judges.compare import Array
from kvproof.guest.layout import Layout
from kvproof.guest.protocol.observations import Part
from kvproof.oracle.error_bounds import Floats

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held

_NOUNS = {"pipeline": "stage", "data": "replica", "shard": "shard", "expert": "expert rank", "tensor": "tensor rank"}


def _parts(held: "Held") -> list[Part]:
    if isinstance(held, np.ndarray):
        return [Part(held, [0] * held.ndim, held.shape)]
    return [held] if isinstance(held, Part) else held


class _Share:
    """What one device holds of one array, in its place within the whole."""

    def __init__(self, parts: Sequence[Part], shape: Sequence[int]) -> None:
        self.values: Array = np.full(shape, np.nan)
        self.held: NDArray[np.bool_] = np.zeros(shape, dtype=bool)
        self.misfit, self.is_at_odds = "", False
        for part in (part for part in parts if part.values.size):
            frame = tuple(shape) if len(part.offsets) == len(shape) else (math.prod(shape),)
            block = tuple(slice(at, at + size) for at, size in zip(part.offsets, part.values.shape, strict=False))
            inside = all(0 <= each.start <= each.stop <= end for each, end in zip(block, frame, strict=False))
            if tuple(part.shape) != tuple(shape) or not inside:
                self.misfit = f"a part of shape {part.values.shape} at {tuple(part.offsets)} of {tuple(part.shape)}"
                continue
            twice = self.held.reshape(frame)[block]
            earlier = self.values.reshape(frame)[block][twice]
            self.is_at_odds |= not np.array_equal(earlier, part.values[twice].astype(np.float64), equal_nan=True)
            self.values.reshape(frame)[block] = part.values
            self.held.reshape(frame)[block] = True


class Holdings:
    """One quantity, such as the weights, on all devices at one moment.

    `views` has whole arrays for each device: its own parts, filled out from the first device that holds the rest. So
    two views differ exactly where overlaps do.
    """

    def __init__(self, devices: Sequence[Mapping[str, "Held"]], layout: Layout) -> None:
        self._layout = layout
        self._shares: dict[str, dict[int, _Share]] = {}
        self.views = [{n: each for n, each in own.items() if isinstance(each, np.ndarray)} for own in devices]
        self.is_split = layout.data < layout.devices or list(map(len, self.views)) != list(map(len, devices))
        for name in dict.fromkeys(name for own in devices for name in own) if self.is_split else ():
            if parts := {number: found for number, own in enumerate(devices) if (found := _parts(own.get(name, [])))}:
                self._assemble(name, parts)

    def _assemble(self, name: str, parts: Mapping[int, Sequence[Part]]) -> None:
        shape = next(iter(parts.values()))[0].shape
        shares = self._shares[name] = {device: _Share(own, shape) for device, own in parts.items()}
        whole = np.full(shape, np.nan)
        for share in reversed(shares.values()):
            whole = np.where(share.held, share.values, whole)
        for device, view in enumerate(self.views):
            view[name] = np.where(shares[device].held, shares[device].values, whole) if device in shares else whole

    def _counts(self, name: str) -> NDArray[np.int64]:
        return np.asarray(np.sum([share.held for share in self._shares[name].values()], axis=0))

    def gap(self, name: str) -> str:
        """Say how an array's parts fail to make up the whole; nothing if they do."""
        if name not in self._shares:
            return ""
        for device, share in self._shares[name].items():
            if share.misfit:
                return f"{self._name(device)} holds {share.misfit}, which does not fit shape {share.held.shape}"
        missing = np.flatnonzero(self._counts(name) == 0)
        return f"no device holds {len(missing)} of its elements, from element {missing[0]}" if len(missing) else ""

    def holder_at_odds(self, name: str) -> str:
        """Name a device whose own parts differ where they overlap, as a tied weight's on two of its stages may."""
        return next(
            (self._name(device) for device, share in self._shares.get(name, {}).items() if share.is_at_odds), ""
        )

    def copies(self, name: str) -> int:
        """Return how many devices hold an element of this array, at most."""
        if name not in self._shares:
            return sum(name in view for view in self.views)
        return int(self._counts(name).max())

    def _holders(self, name: str, element: int | None = None) -> Iterator[int]:
        if not self.is_split:
            yield from (device for device, view in enumerate(self.views) if name in view)
        for device, share in self._shares.get(name, {}).items():
            if share.held.any() if element is None else share.held.flat[element]:
                yield device

    def device_with(self, device: int, name: str, element: int | None = None) -> int:
        """Return the device from which a view has an element."""
        holders = list(self._holders(name, element))
        return device if device in holders or not holders else holders[0]

    def _name(self, device: int) -> str:
        layout = self._layout
        if layout.data == layout.devices:
            return f"replica {device}"
        places = [f"{_NOUNS[axis]} {layout.index(device, axis)}" for axis in layout.order if layout.length(axis) > 1]
        return f"device {device} ({', '.join(places)})"

    def holder(self, device: int, name: str, element: int) -> str:
        return self._name(self.device_with(device, name, element))

    def holder_without(self, name: str, gradients: "Holdings") -> str:
        """Name a device that holds some of a weight and none of its gradient, if the others do not make up for it."""
        if gradients.copies(name) and not gradients.gap(name):
            return ""
        lacking = [device for device in self._holders(name) if device not in gradients._holders(name)]
        return self._name(lacking[0]) if lacking else ""

    def shares(self) -> dict[str, dict[str, Floats]]:
        """Return, for each device of a split layout, 1 for the elements that it holds and 0 for the rest."""
        return {
            self._name(device): {
                name: own[device].held.astype(np.float64) for name, own in self._shares.items() if device in own
            }
            for device in range(len(self.views) if self.is_split else 0)
        }
