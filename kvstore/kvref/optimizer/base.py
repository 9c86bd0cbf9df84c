"""What all optimizers share: the count, the schedule, rescaling, precision and travel by name."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from kvref import arguments, arrays, dtypes, placement
from kvref import lr_scheduler as schedules
from kvref.arrays import Dense
from kvref.errors import ArgumentError
from kvref.placement import Device
from kvref.specs import Registry, Spec, refuse_own_init, settle

MASTER = "master"
Moments = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class State:
    """One weight's optimizer state. Every array has the weight's shape, so any slice of a state is a state."""

    step: int
    """Updates applied so far, counted from `begin_num_update`."""
    arrays: Mapping[str, Dense]

    def _copy_to(self, device: Device) -> "State":
        return State(self.step, {name: arrays.copy_to(value, device) for name, value in self.arrays.items()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer(abc.ABC):
    """An update rule. It computes and keeps state in float32 at least; `multi_precision` adds a float32 weight.

    A `learning_rate` that is given becomes the schedule's `base_lr`. Left unset, it is the schedule's own, if any.
    """

    default_learning_rate: ClassVar[float] = 0.01

    learning_rate: float | None = None
    wd: float = 0.0
    rescale_grad: float = 1.0
    clip_gradient: float | None = None
    lr_scheduler: schedules.LRScheduler | None = None
    begin_num_update: int = 0
    multi_precision: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refuse_own_init(cls)

    def __post_init__(self) -> None:
        settle(self, "wd", arguments.real, least=0)
        settle(self, "rescale_grad", arguments.real)
        settle(self, "begin_num_update", arguments.integer)
        settle(self, "multi_precision", arguments.flag)
        if self.clip_gradient is not None:
            settle(self, "clip_gradient", arguments.positive)
        schedule = self.lr_scheduler
        if not isinstance(schedule, schedules.LRScheduler | None):
            raise ArgumentError(f"lr_scheduler must be a kvref.lr_scheduler.LRScheduler, not {schedule!r:.60}.")
        if self.learning_rate is None:
            own = None if schedule is None else schedule.base_lr
            object.__setattr__(self, "learning_rate", self.default_learning_rate if own is None else own)
        settle(self, "learning_rate", arguments.real, least=0)
        if schedule is not None and schedule.base_lr != self.learning_rate:
            object.__setattr__(self, "lr_scheduler", dataclasses.replace(schedule, base_lr=self.learning_rate))

    @property
    def is_lazy(self) -> bool:
        """Whether a row-sparse gradient leaves the other rows, and their state, untouched."""
        return False

    def moment_names(self) -> tuple[str, ...]:
        """Name the arrays of the state, which start at zero."""
        return ()

    @abc.abstractmethod
    def formula(self, weight: Any, grad: Any, moments: Moments, *, lr: float, wd: float, step: int) -> Any:
        """Give the new weight from the rescaled gradient, and put new arrays in `moments`. Change no array in place.

        The arrays are numpy's, or on a GPU CuPy's; numpy's functions take both.
        """

    def state_names(self, dtype: dtypes.DType) -> tuple[str, ...]:
        keeps_master = self.multi_precision and dtypes.widened(dtype) != dtype
        return (*self.moment_names(), *([MASTER] if keeps_master else []))

    def create_state(self, weight: Dense) -> State:
        device, wide = arrays.device_of(weight), dtypes.widened(weight.dtype)
        held = {
            name: arrays.copy_to(weight, device, wide) if name == MASTER else arrays.zeros(weight.shape, wide, device)
            for name in self.state_names(weight.dtype)
        }
        return State(self.begin_num_update, held)

    def rate(self, num_update: int) -> float:
        """Give the learning rate of update number `num_update`."""
        assert self.learning_rate is not None
        # A numpy float would have the update computed in float64.
        return self.learning_rate if self.lr_scheduler is None else float(self.lr_scheduler(num_update))

    def clipped(self, grad: Any) -> Any:
        return grad if self.clip_gradient is None else np.clip(grad, -self.clip_gradient, self.clip_gradient)

    def apply(
        self,
        weight: Dense,
        grad: Dense,
        state: State,
        *,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        steps_missed: int = 0,
    ) -> tuple[Dense, State]:
        """Give the weight and the state after one update. The arguments, all on one device, are left as they are.

        `steps_missed` counts the steps that this weight sat out: the schedule went on, and its own count did not.
        """
        if grad.shape != weight.shape or not dtypes.is_float(weight.dtype):
            raise ArgumentError(
                f"An update needs a float weight and a gradient of its shape, "
                f"not {weight.dtype} {weight.shape} and {grad.shape}."
            )
        step, device, wide = state.step + 1, arrays.device_of(weight), dtypes.widened(weight.dtype)
        moments = {name: arrays.unwrapped(value, device) for name, value in state.arrays.items()}
        with np.errstate(all="ignore"), placement.activated(device):
            start = _widened(arrays.raw(weight), moments.get(MASTER))
            updated = self.formula(
                start,
                arrays.unwrapped(grad, device).astype(wide, copy=False) * self.rescale_grad,
                moments,
                lr=self.rate(step + steps_missed) * lr_mult,
                wd=self.wd * wd_mult,
                step=step,
            )
            if MASTER in moments:
                moments[MASTER] = updated
            if moments.keys() != state.arrays.keys():
                raise ArgumentError(
                    f"The formula of {type(self).__name__} left the moments {list(moments)}, and its state has "
                    f"{list(state.arrays)}. Name each of them in moment_names()."
                )
            kept, taken = {}, {id(start)}
            for name, value in moments.items():
                if getattr(value, "shape", None) != start.shape:
                    raise ArgumentError(f"The moment {name!r} of {type(self).__name__} needs its weight's shape.")
                # Weights and moments are later changed in place, so no two may be one array.
                kept[name] = _placed(value.astype(wide, copy=id(value) in taken), device)
                taken.add(id(value))
            return _placed(updated.astype(weight.dtype, copy=False), device), State(step, kept)

    def replace(self, **changes: Any) -> Self:
        """Give a copy with some arguments changed. A new schedule's own `base_lr` takes the place of the old rate."""
        if getattr(changes.get("lr_scheduler"), "base_lr", None) is not None:
            changes.setdefault("learning_rate", None)
        return dataclasses.replace(self, **changes)


def _widened(weight: Any, master: Any) -> Any:
    """Give the weight to compute with. Its master counts where it rounds to it; elsewhere the weight was set since."""
    wide = weight.astype(dtypes.widened(weight.dtype), copy=False)
    return wide if master is None else np.where(master.astype(weight.dtype) == weight, master, wide)


def _placed(result: Any, device: Device) -> Dense:
    # numpy turns results of no dimensions into scalars, which cannot be written in place.
    return arrays.placed(np.asarray(result) if device.card is None else result, device)


_REGISTRY: Registry[Optimizer] = Registry("optimizer", Optimizer)
OptimizerType = TypeVar("OptimizerType", bound=Optimizer)


def register(cls: type[OptimizerType]) -> type[OptimizerType]:
    """Let a frozen dataclass be created, and travel, by name. Servers must have run the same registration."""
    _REGISTRY.register(cls)
    return cls


def create(name: str, /, **kwargs: Any) -> Optimizer:
    """Build a registered optimizer from its name, in any letter case."""
    return _REGISTRY.create(name, kwargs)


def to_spec(optimizer: Optimizer) -> Spec:
    """Give plain data from which `from_spec` builds an equal optimizer."""
    spec = _REGISTRY.to_spec(optimizer)
    if optimizer.lr_scheduler is not None:
        spec["arguments"]["lr_scheduler"] = schedules.to_spec(optimizer.lr_scheduler)
    return spec


def from_spec(spec: object) -> Optimizer:
    name, options = _REGISTRY.parts(spec)
    if options.get("lr_scheduler") is not None:
        options["lr_scheduler"] = schedules.from_spec(options["lr_scheduler"])
    return _REGISTRY.create(name, options)
