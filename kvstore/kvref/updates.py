"""One weight with its optimizer state. Local stores, servers and a Trainer's replicas all update through this."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from kvref import arguments, arrays, sparse
from kvref.arrays import Dense
from kvref.errors import ArgumentError
from kvref.optimizer.base import Optimizer, State, from_spec, to_spec
from kvref.placement import Device
from kvref.sparse import RowSparse, Value
from kvref.specs import Spec, settle


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one key is updated. It can be swapped mid-run for another with the same kind of state."""

    optimizer: Optimizer
    lr_mult: float = 1.0
    wd_mult: float = 1.0
    steps_missed: int = 0

    def __post_init__(self) -> None:
        settle(self, "lr_mult", arguments.real, least=0)
        settle(self, "wd_mult", arguments.real, least=0)
        settle(self, "steps_missed", arguments.integer, least=-(2**62))

    def apply(self, weight: Dense, grad: Dense, state: State) -> tuple[Dense, State]:
        return self.optimizer.apply(
            weight, grad, state, lr_mult=self.lr_mult, wd_mult=self.wd_mult, steps_missed=self.steps_missed
        )

    def to_spec(self) -> Spec:
        return vars(self) | {"optimizer": to_spec(self.optimizer)}

    @classmethod
    def from_spec(cls, spec: object) -> "Rule":
        if not isinstance(spec, Mapping) or set(spec) != {field.name for field in dataclasses.fields(cls)}:
            raise ArgumentError(f"{spec!r:.60} is not the spec of an update rule.")
        return cls(**{**spec, "optimizer": from_spec(spec["optimizer"])})


class Slot:
    """Owns a weight, which changes in place under an optimizer, and the state that belongs to it."""

    def __init__(self, value: Dense) -> None:
        self.value = value
        self.state: State | None = None
        """None until the first update."""

    @property
    def device(self) -> Device:
        return arrays.device_of(self.value)

    def receive(self, total: Value, rule: Rule | None) -> None:
        """Take a finished sum on this slot's device: apply the rule once, or without one let the sum replace the value.

        The slot may keep `total`, so the caller gives it up.
        """
        if rule is None:
            self._replace(sparse.densified(total))
            return
        state = self.state or rule.optimizer.create_state(self.value)
        if isinstance(total, RowSparse) and rule.optimizer.is_lazy:
            self.state = self._update_rows(total, rule, state)
        else:
            weight, self.state = rule.apply(self.value, sparse.densified(total), state)
            arrays.copy_into(self.value, weight)

    def _replace(self, total: Dense) -> None:
        if total.dtype != self.value.dtype:
            with np.errstate(over="ignore"):
                total = total.astype(self.value.dtype)
        self.value = arrays.moved(total, self.device)

    def _update_rows(self, grad: RowSparse, rule: Rule, state: State) -> State:
        rows = grad.indices
        before = State(state.step, {name: sparse.take_rows(table, rows) for name, table in state.arrays.items()})
        weight, after = rule.apply(sparse.take_rows(self.value, rows), grad.data, before)
        sparse.put_rows(self.value, rows, weight)
        for name, table in state.arrays.items():
            sparse.put_rows(table, rows, after.arrays[name])
        return State(after.step, state.arrays)

    def assign(self, value: Dense) -> None:
        """Overwrite the weight and keep the state."""
        arrays.copy_into(self.value, value)

    def move_to(self, device: Device) -> None:
        self.value = arrays.copy_to(self.value, device)
        self.state = self.state and self.state._copy_to(device)
