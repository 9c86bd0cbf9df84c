"""The update rules. Where weight decay enters, before clipping or after, is as in MXNet 1.9."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from kvref import arguments
from kvref.optimizer.base import Moments, Optimizer, register
from kvref.specs import settle


def _average(old: Any, new: Any, keep: float) -> Any:
    return keep * old + (1 - keep) * new


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Test(Optimizer):
    """Add the rescaled gradient to the weight."""

    __test__: ClassVar[bool] = False

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        return weight + grad


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithMomentum(Optimizer):
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "momentum", arguments.real, least=0)

    def moment_names(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        descent = lr * (self.clipped(grad) + wd * weight) if wd else lr * self.clipped(grad)
        if not self.momentum:
            return weight - descent
        moments["momentum"] = self.momentum * moments["momentum"] - descent
        return weight + self._move(moments["momentum"], descent)

    def _move(self, velocity: Any, descent: Any) -> Any:
        return velocity


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class SGD(_WithMomentum):
    """Stochastic gradient descent, with momentum if asked."""

    lazy_update: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "lazy_update", arguments.flag)

    @property
    def is_lazy(self) -> bool:
        return self.lazy_update


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class NAG(_WithMomentum):
    """Nesterov's accelerated gradient."""

    def _move(self, velocity: Any, descent: Any) -> Any:
        return self.momentum * velocity - descent


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithBetas(Optimizer):
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "beta1", arguments.real, least=0, below=1)
        settle(self, "beta2", arguments.real, least=0, below=1)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(_WithBetas):
    """Kingma and Ba's Adam, with the bias correction folded into the rate."""

    default_learning_rate: ClassVar[float] = 0.001
    epsilon: float = 1e-8
    lazy_update: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "epsilon", arguments.real, least=0)
        settle(self, "lazy_update", arguments.flag)

    @property
    def is_lazy(self) -> bool:
        return self.lazy_update

    def moment_names(self) -> tuple[str, ...]:
        return ("mean", "variance")

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        grad = self.clipped(grad + wd * weight)
        mean = moments["mean"] = _average(moments["mean"], grad, self.beta1)
        variance = moments["variance"] = _average(moments["variance"], grad * grad, self.beta2)
        corrected_lr = lr * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        return weight - corrected_lr * mean / (np.sqrt(variance) + self.epsilon)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Adamax(_WithBetas):
    """Adam with the infinity norm."""

    default_learning_rate: ClassVar[float] = 0.002

    def moment_names(self) -> tuple[str, ...]:
        return ("mean", "peak")

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        grad = self.clipped(grad + wd * weight)
        mean = moments["mean"] = _average(moments["mean"], grad, self.beta1)
        peak = moments["peak"] = np.maximum(self.beta2 * moments["peak"], abs(grad))
        # An element that has seen only zeros stays where it is, where the plain formula gives 0/0.
        return np.where(peak == 0, weight, weight - lr / (1 - self.beta1**step) * mean / peak)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class FTML(_WithBetas):
    """Zheng and Kwok's Follow the Moving Leader."""

    beta1: float = 0.6
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "epsilon", arguments.real, least=0)

    def moment_names(self) -> tuple[str, ...]:
        return ("d", "variance", "z")

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        grad = self.clipped(grad + wd * weight)
        variance = moments["variance"] = _average(moments["variance"], grad * grad, self.beta2)
        if lr == 0:  # The formula divides by the rate, and a schedule may reach zero.
            return weight
        d = (1 - self.beta1**step) / lr * (np.sqrt(variance / (1 - self.beta2**step)) + self.epsilon)
        moments["z"] = _average(moments["z"], grad, self.beta1) - (d - self.beta1 * moments["d"]) * weight
        moments["d"] = d
        return -moments["z"] / d


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSProp(Optimizer):
    """Tieleman and Hinton's RMSProp, or with `centered` the variant of Graves."""

    default_learning_rate: ClassVar[float] = 0.001
    gamma1: float = 0.9
    gamma2: float = 0.9
    epsilon: float = 1e-8
    centered: bool = False
    clip_weights: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "gamma1", arguments.real, least=0, below=1)
        settle(self, "gamma2", arguments.real, least=0)
        settle(self, "epsilon", arguments.real, least=0)
        settle(self, "centered", arguments.flag)
        if self.clip_weights is not None:
            settle(self, "clip_weights", arguments.positive)

    def moment_names(self) -> tuple[str, ...]:
        return ("square", "mean", "momentum") if self.centered else ("square",)

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        grad = self.clipped(grad + wd * weight)
        square = moments["square"] = _average(moments["square"], grad * grad, self.gamma1)
        if self.centered:
            mean = moments["mean"] = _average(moments["mean"], grad, self.gamma1)
            # Under a steady gradient the difference can round to below zero.
            descent = lr * grad / np.sqrt(np.maximum(square - mean * mean, 0.0) + self.epsilon)
            moments["momentum"] = self.gamma2 * moments["momentum"] - descent
            weight = weight + moments["momentum"]
        else:
            weight = weight - lr * grad / np.sqrt(square + self.epsilon)
        return weight if self.clip_weights is None else np.clip(weight, -self.clip_weights, self.clip_weights)


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaGrad(Optimizer):
    """Duchi, Hazan and Singer's AdaGrad."""

    eps: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, "eps", arguments.real, least=0)

    @property
    def is_lazy(self) -> bool:
        return True

    def moment_names(self) -> tuple[str, ...]:
        return ("history",)

    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        grad = self.clipped(grad)
        history = moments["history"] = moments["history"] + grad * grad
        return weight - lr * (grad / np.sqrt(history + self.eps) + wd * weight)
