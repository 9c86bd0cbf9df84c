"""Arrays and optimizers, in kvref's terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import kvref
import kvref.dtypes

if TYPE_CHECKING:
    from kvproof.guest.protocol.operations import Optimizer
    from kvproof.guest.recipes import Array


def plain(value: Any) -> Array:
    """Return a copy on the host. 16-bit values widen, since the channel knows no bfloat16."""
    host = kvref.to_numpy(value)
    return host.astype(np.float32 if host.dtype.itemsize < 4 else host.dtype)


def card_of(value: Any) -> int | None:
    """Return the card that CuPy, and not kvref, says that an array is on."""
    raw = value.raw if isinstance(value, kvref.Array) else value
    return None if isinstance(raw, np.ndarray) else int(raw.device.id)


def typed(values: Array, dtype: str) -> Array:
    return values.astype(kvref.dtypes.named(dtype))


def optimizer_of(spec: Optimizer, **more: Any) -> kvref.optimizer.Optimizer:
    schedule, schedules = spec.schedule, kvref.lr_scheduler
    if schedule is not None:
        base: dict[str, Any] = {} if schedule.base is None else {"base_lr": schedule.base}
        if schedule.form == "factor":
            more["lr_scheduler"] = schedules.FactorScheduler(step=schedule.every, factor=schedule.factor, **base)
        else:
            more["lr_scheduler"] = schedules.PolyScheduler(max_update=schedule.length, pwr=1, **base)
    return kvref.optimizer.create(spec.name, **spec.options, **more)
