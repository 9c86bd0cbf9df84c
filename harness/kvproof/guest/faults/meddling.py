"""Ways to look at and to alter a kvref run that several faults share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any


def memory(value: Any) -> Any:
    """Return the flat memory behind a contiguous dense array on any device. Writing to it changes the array."""
    from kvref import arrays

    return arrays.raw(value).reshape(-1)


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
