"""A weight with one replica on each device, and its gradients. There is no autograd: the caller sets them."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kvref import arguments, arrays, dtypes, keys, placement, sparse
from kvref.arrays import Dense
from kvref.errors import ArgumentError, StateError
from kvref.placement import HOST, Device
from kvref.sparse import RowSparse, Value

if TYPE_CHECKING:
    from kvref.trainer.sites import Site

_STORAGE_TYPES = ("default", "row_sparse")


@dataclasses.dataclass
class Gradient:
    value: Value
    fresh: bool = True
    """No step has used it yet."""
    summed: bool = False
    """It already holds the other replicas' shares."""


class Parameter:
    """A named weight. `grad_req`, `lr_mult` and `wd_mult` may be changed between steps.

    `grad_req` says what `set_grad` does: "write" replaces the gradient, "add" accumulates until the next step, and
    "null" ignores it, which freezes the weight. A weight of `stype="row_sparse"` has no replicas: it lives in the
    Trainer's store and is read with `row_sparse_data`.
    """

    def __init__(
        self,
        name: str,
        value: Any,
        devices: Sequence[Device] | Device | None = None,
        *,
        grad_req: str = "write",
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        stype: str = "default",
        grad_stype: str | None = None,
    ) -> None:
        if not isinstance(keys.checked(name), str) or not name:
            raise ArgumentError(f"A parameter's name is a str that is not empty, not {name!r}.")
        self.name = name
        self.devices = _distinct_devices(devices)
        self.stype = arguments.choice("stype", stype, _STORAGE_TYPES)
        self.grad_stype = arguments.choice("grad_stype", grad_stype or stype, _STORAGE_TYPES)
        self.lr_mult = arguments.real("lr_mult", lr_mult, least=0)
        self.wd_mult = arguments.real("wd_mult", wd_mult, least=0)
        start = value if isinstance(value, RowSparse) else arrays.as_dense(value)
        self.shape: tuple[int, ...] = start.shape
        self.dtype = dtypes.named(start.dtype)
        if not self.shape and "row_sparse" in (self.stype, self.grad_stype):
            raise ArgumentError(f"Parameter {name!r} has no dimensions, so it has no rows.")
        self._grads: dict[Device, Gradient] = {}
        self.grad_req = grad_req
        places = self.devices if self.stype == "default" else (HOST,)
        self._replicas = {device: sparse.dense_copy(start, device) for device in places}
        self._site: Site | None = None

    @property
    def grad_req(self) -> str:
        return self._grad_req

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        request = arguments.choice("grad_req", request, ("write", "add", "null"))
        if request != "null" and not dtypes.is_float(self.dtype):
            raise ArgumentError(f"Parameter {self.name!r} is {self.dtype}, so it needs grad_req='null'.")
        self._grad_req = request
        if request == "null":
            self.zero_grad()

    def data(self, device: Device | None = None) -> Dense:
        """Give the device's replica, which steps change in place. Write to it only through `set_data`."""
        if self.stype != "default":
            raise StateError(f"Parameter {self.name!r} is row-sparse; read it with row_sparse_data.")
        return self._replicas[self._one_of_ours(device)]

    def list_data(self) -> list[Dense]:
        return [self.data(device) for device in self.devices]

    def row_sparse_data(self, row_id: Any, device: Device | None = None) -> RowSparse:
        """Give a copy of some rows of a row-sparse weight, sorted and distinct, on the device."""
        device = self._one_of_ours(device)
        if self.stype == "default":
            raise StateError(f"Parameter {self.name!r} is dense; read it with data.")
        rows = np.unique(sparse.row_numbers(row_id, self.shape[0]))
        data = self._site.rows(self, rows) if self._site else sparse.take_rows(self._first_replica(), rows)
        return RowSparse(rows, arrays.copy_to(data, device), self.shape)

    def set_data(self, data: Any) -> None:
        """Overwrite the weight everywhere, keeping its optimizer state. Every worker calls it; rank 0's value wins."""
        value = arrays.moved(sparse.densified(self._fitting("value", data)), HOST, self.dtype)
        if self._site:
            self._site.assign({self: value})
        elif self.stype != "default":
            self._replicas[HOST] = arrays.copy_to(value, HOST)
        else:
            for replica in self._replicas.values():
                arrays.copy_into(replica, value)

    def grad(self, device: Device | None = None) -> Value:
        """Give the device's latest gradient, or zeros. That of a 16-bit weight is held in float32."""
        device = self._one_of_ours(device)
        return self._grads[device].value if device in self._grads else self._zeros(device)

    def list_grad(self) -> list[Value]:
        return [self.grad(device) for device in self.devices]

    def set_grad(self, grad: Any, device: Device | None = None) -> None:
        """Copy in one device's gradient, summed over its samples. A step uses it up."""
        device = self._one_of_ours(device)
        given = self._fitting("gradient", grad)
        if self.grad_stype == "default":
            given = sparse.densified(given)
        elif not isinstance(given, RowSparse):
            raise ArgumentError(f"Parameter {self.name!r} has grad_stype='row_sparse', so it needs a kvref.RowSparse.")
        if self._grad_req == "null":
            return
        held = self._grads.get(device)
        if self._grad_req == "add" and held is not None and held.fresh:
            held.value = self._accumulated([held.value, given], device)
        else:
            self._grads[device] = Gradient(self._accumulated([given], device))

    def zero_grad(self) -> None:
        """Drop the gradients of all devices. It is not needed after a step."""
        self._grads.clear()

    def __repr__(self) -> str:
        return f"<Parameter {self.name!r} {self.dtype} {self.shape} on {len(self.devices)} devices>"

    def _first_replica(self) -> Dense:
        if not self._replicas:
            raise StateError(
                f"The weight of {self.name!r} was lost with its store, which failed or was closed before the Trainer. "
                "Close the Trainer first, or give the weight anew with set_data."
            )
        return next(iter(self._replicas.values()))

    def _accumulated(self, terms: list[Any], device: Device) -> Value:
        wide = dtypes.widened(self.dtype)
        if self.grad_stype == "row_sparse":
            return sparse.sum_rows(terms, device, wide)
        total = arrays.copy_to(terms[-1], device, wide)
        with np.errstate(over="ignore", invalid="ignore"):
            for earlier in terms[:-1]:
                total += earlier
        return total

    def _has_fresh_grad(self, device: Device) -> bool:
        return device in self._grads and self._grads[device].fresh

    def _contributions(self) -> list[Value]:
        """Give what each device adds to this step: its fresh gradient, or zeros."""
        for device in self.devices:
            if not self._has_fresh_grad(device):
                self._grads[device] = Gradient(self._zeros(device), fresh=False)
        return self.list_grad()

    def _use_up_grads(self) -> None:
        for gradient in self._grads.values():
            gradient.fresh = gradient.summed = False

    def _zeros(self, device: Device) -> Value:
        wide = dtypes.widened(self.dtype)
        if self.grad_stype == "row_sparse":
            return RowSparse([], arrays.zeros((0, *self.shape[1:]), wide, device), self.shape)
        return arrays.zeros(self.shape, wide, device)

    def _fitting(self, what: str, given: Any) -> Value:
        value = given if isinstance(given, RowSparse) else arrays.as_dense(given, dtypes.widened(self.dtype))
        if value.dtype != self.dtype:
            dtypes.named(value.dtype)
        if value.shape != self.shape:
            raise ArgumentError(f"Parameter {self.name!r} has shape {self.shape}, and this {what} has {value.shape}.")
        return value

    def _one_of_ours(self, device: Device | None) -> Device:
        if device is None and len(self.devices) == 1:
            return self.devices[0]
        if device is None or device not in self.devices:
            raise ArgumentError(f"Parameter {self.name!r} is on {list(self.devices)}; name one, not {device!r:.60}.")
        return device


def _distinct_devices(given: Sequence[Device] | Device | None) -> tuple[Device, ...]:
    if given is None:
        given = placement.devices(1)
    chosen = tuple(map(placement.checked, given if isinstance(given, list | tuple) else [given]))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ArgumentError(f"A parameter needs one or more distinct devices, not {list(chosen)}.")
    return chosen
