"""A scenario's optimizer as a chain of optax's transformations, with two links that record what passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from kvproof.guest import Setup

FEATURES = ("nag", "adam", "adamw", "adamax", "rmsprop", "adagrad", "factor_schedule", "linear_schedule", "multipliers")
CONVENTIONS = {"momentum": "buffer", "adam_epsilon": "corrected", "linear_start": "zero", "unused": "zero"}
DEFAULTS: dict[str, dict[str, float]] = {  # from optax's documentation
    "sgd": {"momentum": 0.0, "wd": 0.0},
    "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "wd": 0.0},
    "adamw": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "wd": 1e-4},
    "rmsprop": {"gamma1": 0.9, "epsilon": 1e-8, "wd": 0.0},
}

_KEYWORDS = {"beta1": "b1", "beta2": "b2", "epsilon": "eps", "gamma1": "decay"}
_ALWAYS: dict[str, dict[str, Any]] = {"nag": {"nesterov": True}, "adagrad": {"initial_accumulator_value": 0.0}}
_MOST_SKIPS = 1000  # in a row, after which `apply_if_finite` gives up


class Norm(NamedTuple):
    seen_norm: Any


class Gradients(NamedTuple):
    seen_gradients: Any


def _recorder(blank: Any, record: Any) -> Any:
    return optax.GradientTransformation(blank, lambda gradients, *_: (gradients, record(gradients)))


@dataclass(frozen=True)
class Rule:
    """All that a compiled update depends on. A constant learning rate and the norm's limit are in its state instead."""

    name: str
    options: tuple[tuple[str, float], ...]
    schedule: tuple[str, float, float, int, int] | None  # form, base, factor, every and length
    multipliers: tuple[tuple[str, tuple[float, float] | None], ...]  # of each weight's rate and decay; None: untrained
    clips: bool
    skips: bool
    accumulation: str  # "", or what `MultiSteps` takes of the micro-batches: their "mean" or their "sum"
    accumulator_dtype: str  # its default, float32, would round float64 gradients

    def _optimizer(self, rate: Any, decay_multiplier: float) -> Any:
        options = {_KEYWORDS.get(key, key): value for key, value in self.options}
        links = [optax.clip(options.pop("clip_gradient"))] if "clip_gradient" in options else []
        if "wd" in options and self.name == "adamw":
            options["weight_decay"] = options.pop("wd") * decay_multiplier
        elif "wd" in options:
            links.append(optax.add_decayed_weights(options.pop("wd") * decay_multiplier))
        make = getattr(optax, "sgd" if self.name == "nag" else self.name)
        return optax.chain(*links, make(rate, **options, **_ALWAYS.get(self.name, {})))

    def _chain(self, learning_rate: Any, max_norm: Any) -> Any:
        links = []
        if self.clips:
            blank = Norm(jnp.zeros((), max_norm.dtype))
            links += [_recorder(lambda _: blank, lambda gradients: Norm(optax.tree.norm(gradients)))]
            links += [optax.clip_by_global_norm(max_norm)]
        links.append(_recorder(lambda weights: Gradients(optax.tree.zeros_like(weights)), Gradients))
        groups = {
            str(pair): optax.set_to_zero() if pair is None else self._optimizer(learning_rate * pair[0], pair[1])
            for pair in dict.fromkeys(pair for _, pair in self.multipliers)
        }
        labels = {name: str(pair) for name, pair in self.multipliers}
        return optax.chain(*links, optax.partition(groups, labels) if len(groups) > 1 else groups.popitem()[1])

    def _rate(self, constant: float) -> Any:
        if self.schedule is None:
            return constant
        form, base, factor, every, length = self.schedule
        if form == "linear":
            return optax.linear_schedule(base, 0.0, length)
        return optax.exponential_decay(base, every, factor, staircase=True)

    def build(self, *, rate: float = 0.0, max_norm: float = 0.0, passes: Any = 1) -> Any:
        """Return the transformation. Only its `init` reads `rate` and `max_norm`, and only `update` reads `passes`."""
        chain = optax.inject_hyperparams(self._chain)(learning_rate=self._rate(rate), max_norm=max_norm)
        if self.skips:
            chain = optax.apply_if_finite(chain, _MOST_SKIPS)
        if self.accumulation:
            chain = optax.MultiSteps(
                chain,
                lambda _: passes,
                use_grad_mean=self.accumulation == "mean",
                accumulator_dtype=self.accumulator_dtype,
            )
        frozen = {name: pair is None for name, pair in self.multipliers}
        return optax.chain(optax.freeze(frozen), chain) if any(frozen.values()) else chain


def rule_of(setup: Setup, accumulation: str) -> Rule:
    options, schedule = dict(setup.optimizer.options), setup.optimizer.schedule
    rate = options.pop("learning_rate")
    return Rule(
        setup.optimizer.name,
        tuple(sorted(options.items())),
        None if schedule is None else (schedule.form, rate, schedule.factor, schedule.every, schedule.length),
        tuple(
            (each.name, (each.lr_mult, each.wd_mult) if each.role == "dense" else None)
            for each in setup.parameters
            if not each.tied_to
        ),
        clips=setup.clip_norm is not None,
        skips=setup.skip_nonfinite,
        accumulation=accumulation,
        accumulator_dtype="float64" if accumulation and setup.dtype == "float64" else "float32",
    )


def leaves(state: Any) -> Mapping[tuple[str, ...], Any]:
    """Return the arrays of a state by their paths, which end in a weight's name where they belong to one."""
    return {path_names(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def path_names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr([key], simple=True) for key in path)
