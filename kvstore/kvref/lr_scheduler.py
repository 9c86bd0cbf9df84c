"""Learning-rate schedules. Each is a pure function of the update's number; the first update is number 1."""

import abc
import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from kvref import arguments
from kvref.errors import ArgumentError
from kvref.specs import Registry, Spec, refuse_own_init, settle

__all__ = ["CosineScheduler", "FactorScheduler", "LRScheduler", "MultiFactorScheduler", "PolyScheduler", "register"]

_DEFAULT_BASE_LR = 0.01
_STEPWISE_DECAYS_MAX = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class LRScheduler(abc.ABC):
    """A warm-up, then a decay. Left unset, `base_lr` is the optimizer's learning rate, or 0.01 on its own."""

    base_lr: float | None = None
    warmup_steps: int = 0
    warmup_begin_lr: float = 0
    warmup_mode: str = "linear"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refuse_own_init(cls)

    def __post_init__(self) -> None:
        settle(self, "warmup_steps", arguments.integer)
        settle(self, "warmup_begin_lr", arguments.real, least=0)
        settle(self, "warmup_mode", lambda name, mode: arguments.choice(name, mode, ("linear", "constant")))
        if self.base_lr is not None:
            settle(self, "base_lr", arguments.real, least=0)
            if self.warmup_begin_lr > self.base_lr:
                raise ArgumentError(f"warmup_begin_lr {self.warmup_begin_lr} is above base_lr {self.base_lr}.")

    def __call__(self, num_update: int) -> float:
        base = _DEFAULT_BASE_LR if self.base_lr is None else self.base_lr
        if num_update >= self.warmup_steps:
            return self.decayed(base, num_update)
        if self.warmup_mode == "constant":
            return self.warmup_begin_lr
        return self.warmup_begin_lr + (base - self.warmup_begin_lr) * num_update / self.warmup_steps

    @abc.abstractmethod
    def decayed(self, base: float, num_update: int) -> float:
        """Give the rate once the warm-up is over."""


_REGISTRY: Registry[LRScheduler] = Registry("schedule", LRScheduler)
S = TypeVar("S", bound=LRScheduler)


def register(cls: type[S]) -> type[S]:
    """Let a frozen dataclass travel by name. Servers must have run the same registration."""
    _REGISTRY.register(cls)
    return cls


def to_spec(schedule: LRScheduler) -> Spec:
    return _REGISTRY.to_spec(schedule)


def from_spec(spec: object) -> LRScheduler:
    return _REGISTRY.create(*_REGISTRY.parts(spec))


def _factor(name: str, value: object) -> float:
    factor = arguments.real(name, value, least=0)
    if factor > 1:
        raise ArgumentError(f"{name} must be at most 1, so that the rate falls, not {factor}.")
    return factor


def _decayed_by(factor: float, base: float, decays: int) -> float:
    """Round after each decay, as MXNet does. Past a limit, take a power, so that the cost of a call has a bound."""
    stepwise = min(decays, _STEPWISE_DECAYS_MAX)
    return _multiplied(base, factor, stepwise) * factor ** (decays - stepwise)


@functools.lru_cache(maxsize=256)
def _multiplied(base: float, factor: float, times: int) -> float:
    return math.prod(itertools.repeat(factor, times), start=base)


def _rising_steps(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ArgumentError(f"{name} must be a list of update numbers, not {value!r:.60}.")
    steps = tuple(arguments.integer(name, step, least=1) for step in value)
    if list(steps) != sorted(set(steps)):
        raise ArgumentError(f"{name} must rise, and {list(steps)} does not.")
    return steps


@register
@dataclasses.dataclass(frozen=True)
class FactorScheduler(LRScheduler):
    """Multiply the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    step: int
    factor: float = 1
    stop_factor_lr: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "step", arguments.integer, least=1)
        settle(self, "factor", _factor)
        settle(self, "stop_factor_lr", arguments.real, least=0)

    def decayed(self, base: float, num_update: int) -> float:
        decays = int((num_update - 1) // self.step)
        return max(_decayed_by(self.factor, base, decays), self.stop_factor_lr) if decays > 0 else base


@register
@dataclasses.dataclass(frozen=True)
class MultiFactorScheduler(LRScheduler):
    """Multiply the rate by `factor` after each update listed in `step`."""

    step: Sequence[int]
    factor: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "step", _rising_steps)
        settle(self, "factor", _factor)

    def decayed(self, base: float, num_update: int) -> float:
        return _decayed_by(self.factor, base, bisect.bisect_left(self.step, num_update))


@dataclasses.dataclass(frozen=True)
class _Annealing(LRScheduler):
    """Go from the base rate to `final_lr` at `max_update`, and stay there."""

    max_update: int
    final_lr: float = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "max_update", arguments.integer, least=self.warmup_steps + 1)
        settle(self, "final_lr", arguments.real, least=0)

    def decayed(self, base: float, num_update: int) -> float:
        done, total = min(num_update, self.max_update) - self.warmup_steps, self.max_update - self.warmup_steps
        return self.final_lr + (base - self.final_lr) * self._share_left(done, total)

    @abc.abstractmethod
    def _share_left(self, done: int, total: int) -> float: ...


@register
@dataclasses.dataclass(frozen=True)
class PolyScheduler(_Annealing):
    """Fall to `final_lr` along a polynomial of degree `pwr`."""

    pwr: float = dataclasses.field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "pwr", arguments.real, least=0)

    def _share_left(self, done: int, total: int) -> float:
        return math.pow(1 - done / total, self.pwr)


@register
@dataclasses.dataclass(frozen=True)
class CosineScheduler(_Annealing):
    """Fall to `final_lr` along half a cosine wave."""

    def _share_left(self, done: int, total: int) -> float:
        return (1 + math.cos(math.pi * done / total)) / 2
