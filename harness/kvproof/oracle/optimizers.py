"""The update rules and the schedules, from their published formulas."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvproof.guest.protocol.operations import Optimizer
from kvproof.model.errors import CannotTell
from kvproof.model.offer import Capabilities, Conventions
from kvproof.oracle.error_bounds import Ball, constant

_OFF_UNLESS_SET = {"momentum": 0.0, "wd": 0.0, "clip_gradient": 0.0}


@dataclass(frozen=True)
class Slot:
    """One weight, and all that its optimizer remembers of it."""

    weight: Ball
    moments: Mapping[str, Ball] = field(default_factory=dict)
    count: int = 0


@functools.lru_cache(maxsize=1024)
def _one_less_power(base: float, exponent: int, bits: int) -> Ball:
    return 1 - (constant(base, bits) ** exponent if exponent != 1 else constant(base, bits))


@dataclass(frozen=True)
class _Step:
    """The inputs of one update. `gradient` includes the weight decay."""

    slot: Slot
    gradient: Ball
    rate: Ball
    option: Callable[[str], Ball]
    conventions: Conventions

    def moment(self, name: str) -> Ball:
        return self.slot.moments.get(name) or constant(0.0, self.gradient.bits)

    def averaged(self, name: str, decay: str, value: Ball) -> Ball:
        # Some systems compute old + (1 - decay) x (value - old), which rounds at the size of both.
        old = self.moment(name)
        rest = _one_less_power(float(self.option(decay).mid), 1, value.bits)
        mean = self.option(decay) * old + rest * value
        slack = (np.abs(old.mid) + np.abs(value.mid)) * (rest.mid * 2.0 ** (1 - value.bits))
        return Ball(mean.mid, mean.radius + slack, mean.bits)

    def correction(self, decay: str) -> Ball:
        return _one_less_power(float(self.option(decay).mid), self.slot.count, self.gradient.bits)


_Outcome = tuple[Ball, dict[str, Ball]]


def _momentum(step: _Step, *, nesterov: bool) -> _Outcome:
    momentum, by_velocity = step.option("momentum"), step.conventions.momentum == "velocity"
    pushed = step.rate * step.gradient if by_velocity else step.gradient
    moving = momentum * step.moment("m") + pushed if momentum.mid else pushed
    change = pushed + momentum * moving if nesterov else moving
    return step.slot.weight - (change if by_velocity else step.rate * change), {"m": moving}


def _adam(step: _Step) -> _Outcome:
    m, v = step.averaged("m", "beta1", step.gradient), step.averaged("v", "beta2", step.gradient * step.gradient)
    root = step.correction("beta2").sqrt()
    epsilon = step.option("epsilon") * (root if step.conventions.adam_epsilon == "corrected" else 1.0)
    change = step.rate * root / step.correction("beta1") * m / (v.sqrt() + epsilon)
    return step.slot.weight - change, {"m": m, "v": v}


def _adamax(step: _Step) -> _Outcome:
    m = step.averaged("m", "beta1", step.gradient)
    u = (step.option("beta2") * step.moment("u")).maximum(abs(step.gradient))
    ratio = m / u.where(u.mid != 0, 1.0)  # a gradient that has always been zero moves nothing
    return step.slot.weight - step.rate / step.correction("beta1") * ratio, {"m": m, "u": u}


def _ftml(step: _Step) -> _Outcome:
    v = step.averaged("v", "beta2", step.gradient * step.gradient)
    d = step.correction("beta1") / step.rate * ((v / step.correction("beta2")).sqrt() + step.option("epsilon"))
    z = step.averaged("z", "beta1", step.gradient) - (d - step.option("beta1") * step.moment("d")) * step.slot.weight
    return -z / d, {"v": v, "d": d, "z": z}


def _rmsprop(step: _Step) -> _Outcome:
    n = step.averaged("n", "gamma1", step.gradient * step.gradient)
    return step.slot.weight - step.rate * step.gradient / (n + step.option("epsilon")).sqrt(), {"n": n}


def _adagrad(step: _Step) -> _Outcome:
    s = step.moment("s") + step.gradient * step.gradient
    return step.slot.weight - step.rate * step.gradient / (s + step.option("eps")).sqrt(), {"s": s}


_RULES: dict[str, Callable[[_Step], _Outcome]] = {
    "sgd": lambda step: _momentum(step, nesterov=False),
    "nag": lambda step: _momentum(step, nesterov=True),
    "adam": _adam,
    "adamw": _adam,
    "adamax": _adamax,
    "ftml": _ftml,
    "rmsprop": _rmsprop,
    "adagrad": _adagrad,
}


class Rule:
    """A scenario's optimizer, with the target's documented defaults for the options that it leaves unset."""

    def __init__(self, optimizer: Optimizer, offer: Capabilities) -> None:
        self._name, self._schedule, self._conventions = optimizer.name, optimizer.schedule, offer.conventions
        self.options = _OFF_UNLESS_SET | offer.optimizer_defaults.get(optimizer.name, {}) | optimizer.options

    def _option(self, name: str) -> float:
        if name not in self.options:
            raise CannotTell(f"{self._name}'s {name} is unset, and the driver's `optimizer_defaults` do not give it")
        return self.options[name]

    def rate(self, position: int) -> float:
        """Return the learning rate after the schedule has advanced `position` times."""
        schedule = self._schedule
        if schedule is None:
            return self._option("learning_rate")
        base = self._option("learning_rate") if schedule.base is None else schedule.base
        if schedule.form == "factor":
            return base * schedule.factor ** (position // schedule.every)
        return base * max(0.0, 1 - (position + (self._conventions.linear_start == "one")) / schedule.length)

    def apply(self, slot: Slot, gradient: Ball, rate: float, *, wd_mult: float = 1.0, stride: int = 1) -> Slot:
        """Return the slot after one update. `stride` is what the update adds to the count."""
        bits = slot.weight.bits
        if limit := self._option("clip_gradient"):
            gradient = gradient.minimum(limit).maximum(-limit)
        held = constant(rate, bits)
        if self._schedule is not None and self._schedule.form == "linear":
            held = held.inexact(4)  # some systems multiply their way down the line
        weight, decay = slot.weight, self._option("wd") * wd_mult
        if decay and self._name == "adamw":
            weight = (weight * (1 - held * decay)).inexact(2)
        elif decay:
            gradient = gradient + weight * decay
        slot = Slot(weight, slot.moments, slot.count + stride)
        step = _Step(slot, gradient, held, lambda name: constant(self._option(name), bits), self._conventions)
        return Slot(*_RULES[self._name](step), slot.count)


def only_rows(before: Slot, after: Slot, rows: list[int]) -> Slot:
    """Return a lazy update: `after` in these rows, and `before` in the others."""
    shape = before.weight.mid.shape
    chosen = np.zeros((shape[0],) + (1,) * (len(shape) - 1), dtype=bool)
    chosen[rows] = True
    moments = {name: value.where(chosen, before.moments.get(name, 0.0)) for name, value in after.moments.items()}
    return Slot(after.weight.where(chosen, before.weight), moments, after.count)


def compress(value: Ball, residual: Ball | None, threshold: float) -> tuple[Ball, Ball]:
    """Return what 2-bit compression sends, and the new residual."""
    held = value if residual is None else value + residual
    if held.unit is None:
        raise CannotTell("2-bit compression jumps at its threshold, so its input must be exact")
    sent = Ball.of(np.sign(held.mid) * (np.abs(held.mid) >= threshold) * threshold, value.bits)
    return sent, held - sent
