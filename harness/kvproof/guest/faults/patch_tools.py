"""Ways to look at and to alter a kvref run that several faults share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any


def memory(value: Any) -> Any:
    """Return a flat view of a contiguous dense array, on its device. Writing to it changes the array."""
    return value.reshape(-1)


def on_host(value: Any) -> Any:
    """Return a flat copy that can meet those of other devices."""
    import kvref

    return kvref.to_numpy(value).reshape(-1)


def overwrite(target: Any, source: Any) -> None:
    """Copy from any device."""
    from kvref import arrays

    arrays.copy_into(target, source)


def gradients(param: Any) -> list[Any]:
    """Return the memory of the gradient that each device is about to contribute."""
    from kvref import sparse

    return [memory(sparse.payload(value)) for value in param._contributions()]


def holds(trainer: Any, dtype: str) -> bool:
    return any(param.dtype.name == dtype for param in trainer._params)


def replica_count(trainer: Any) -> int:
    return len(trainer._params[0].devices) * (trainer.kvstore.num_workers if trainer.kvstore else 1)


def rescaled(rule: Any, factor: float) -> Any:
    return replace(rule, optimizer=rule.optimizer.replace(rescale_grad=rule.optimizer.rescale_grad * factor))


class Weighted:
    """A batch whose loss has been multiplied by a factor."""

    def __init__(self, batch: Any, factor: float) -> None:
        self._batch, self._factor = batch, factor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def gradient(self, name: str, weight: Any) -> Any:
        return self._batch.gradient(name, weight) * self._factor
