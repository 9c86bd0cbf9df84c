"""Paddle's optimizers and schedulers, built from a scenario."""

from __future__ import annotations

from typing import Any

import paddle

from kvproof.guest import Setup, Unobservable

FEATURES = (
    *("nag", "adam", "adamax", "rmsprop", "adagrad"),
    *("factor_schedule", "linear_schedule", "multipliers", "clip_norm", "clip_gradient"),
)
_MOMENTS = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
DEFAULTS = {  # from the documentation of paddle.optimizer
    "sgd": {"learning_rate": 0.001},
    "adam": _MOMENTS,
    "adamax": _MOMENTS,
    "rmsprop": {"gamma1": 0.95, "epsilon": 1e-6},
    "adagrad": {"eps": 1e-6},
}

_CLASSES = {"nag": "Momentum", **{name.lower(): name for name in ("SGD", "Adam", "Adamax", "RMSProp", "Adagrad")}}
_KEYWORDS = {"wd": "weight_decay", "gamma1": "rho", "eps": "epsilon"}


def scheduler(setup: Setup) -> Any:
    """Return the scenario's scheduler, or None."""
    schedule = setup.optimizer.schedule
    if schedule is None:
        return None
    base = setup.optimizer.options["learning_rate"] if schedule.base is None else schedule.base
    if schedule.form == "factor":
        return paddle.optimizer.lr.StepDecay(base, step_size=schedule.every, gamma=schedule.factor)
    return paddle.optimizer.lr.PolynomialDecay(base, decay_steps=schedule.length, end_lr=0.0, power=1.0)


def build(setup: Setup, parameters: list[Any], schedule: Any, **extra: Any) -> Any:
    """Return the optimizer. An option that the scenario leaves unset stays unset."""
    name = setup.optimizer.name
    options = {_KEYWORDS.get(key, key): float(value) for key, value in setup.optimizer.options.items()}
    keywords: dict[str, Any] = {**options, **extra}
    if schedule is not None:
        keywords["learning_rate"] = schedule
    if keywords.pop("clip_gradient", None):
        keywords["grad_clip"] = paddle.nn.ClipGradByValue(options["clip_gradient"])
    if setup.clip_norm is not None:
        if "grad_clip" in keywords:
            raise Unobservable("a Paddle optimizer clips in one way only")
        keywords["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(setup.clip_norm)
    if name == "nag":
        keywords["use_nesterov"] = True
    class_name = "Momentum" if name == "sgd" and "momentum" in options else _CLASSES[name]
    return getattr(paddle.optimizer, class_name)(parameters=parameters, **keywords)
