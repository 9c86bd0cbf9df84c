"""A scenario's optimizer in MXNet's terms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mxnet as mx

if TYPE_CHECKING:
    from kvproof.guest.protocol.operations import Optimizer, Schedule

_COMMON = {"learning_rate": 0.01, "wd": 0.0}

# As MXNet's API reference gives them.
DEFAULTS = {
    "sgd": {**_COMMON, "momentum": 0.0},
    "nag": {**_COMMON, "momentum": 0.0},
    "adam": {**_COMMON, "learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
    "adamax": {**_COMMON, "learning_rate": 0.002, "beta1": 0.9, "beta2": 0.999},
    "ftml": {**_COMMON, "beta1": 0.6, "beta2": 0.999, "epsilon": 1e-8},
    "rmsprop": {**_COMMON, "learning_rate": 0.001, "gamma1": 0.9, "epsilon": 1e-8},
    "adagrad": {**_COMMON, "eps": 1e-7},
}


def _scheduler(schedule: Schedule) -> Any:
    if schedule.form == "linear":
        base = {} if schedule.base is None else {"base_lr": schedule.base}
        return mx.lr_scheduler.PolyScheduler(max_update=schedule.length, pwr=1, **base)
    scheduler = mx.lr_scheduler.FactorScheduler(step=schedule.every, factor=schedule.factor)
    if schedule.base is not None:
        scheduler.base_lr = schedule.base  # not every release takes it as an argument
    return scheduler


def arguments(optimizer: Optimizer) -> dict[str, Any]:
    """Return the keyword arguments of the optimizer's constructor."""
    schedule = {"lr_scheduler": _scheduler(optimizer.schedule)} if optimizer.schedule else {}
    return {**optimizer.options, **schedule}


def two_bit(threshold: float) -> dict[str, Any]:
    return {"type": "2bit", "threshold": threshold}
