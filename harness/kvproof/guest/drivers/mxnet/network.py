"""A scenario's model as Gluon parameters, and its loss under autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mxnet as mx

from kvproof.guest import Batch, Setup
from kvproof.guest.drivers.mxnet.arrays import to_device

if TYPE_CHECKING:
    from kvproof.guest.protocol.training_scenario import Parameter
    from kvproof.guest.recipes import Array


class Network:
    def __init__(self, setup: Setup, contexts: list[Any]) -> None:
        self.contexts = contexts
        self.parameters = mx.gluon.ParameterDict()
        self._dtype = setup.dtype
        self._loss_dtype = "float64" if setup.dtype == "float64" else "float32"
        for each in setup.parameters:
            if not each.tied_to:
                self._add(each, setup)
        self.by_name = {each.name: self.parameters[each.tied_to or each.name] for each in setup.parameters}
        self.trained = {name: each for name, each in self.parameters.items() if each.grad_req != "null"}

    def _add(self, declared: Parameter, setup: Setup) -> None:
        trained = declared.role in ("dense", "sparse")
        parameter = self.parameters.get(
            declared.name,
            shape=setup.starts[0][declared.name].shape,
            dtype=setup.dtype,
            grad_req="null" if not trained else "add" if setup.accumulates else "write",
            grad_stype="row_sparse" if declared.role == "sparse" else "default",
            lr_mult=declared.lr_mult,
            wd_mult=declared.wd_mult,
        )
        parameter.initialize(ctx=self.contexts, init=mx.init.Zero(), default_init=mx.init.Zero())
        for copy, starts in zip(parameter.list_data(), setup.starts):
            copy[:] = starts[declared.name]

    def _widened(self, array: Any) -> Any:
        # Not `astype`, whose backward pass overwrites a gradient that should accumulate.
        return array if self._dtype == self._loss_dtype else mx.nd.cast(array, dtype=self._loss_dtype)

    def _distances(self, name: str, batch: Batch, context: Any) -> Any:
        """Return how far a parameter is from each sample's target."""
        weight = self.by_name[name].data(context)
        if not batch.samples:  # no NDArray is empty, so one padding sample of weight zero stands in
            return 0 * weight
        if name in batch.rows:
            rows = to_device(batch.rows[name], "int64", context)
            weight = mx.nd.Embedding(rows, weight, *weight.shape, dtype=weight.dtype, sparse_grad=True)
        return mx.nd.broadcast_sub(self._widened(weight), to_device(batch.targets[name], self._loss_dtype, context))

    def backward(self, batches: list[Batch]) -> None:
        """Run one backward pass on every device, of the loss summed over its samples."""
        for batch, context in zip(batches, self.contexts):
            names = [name for name in batch.targets if self.by_name[name].grad_req != "null"]
            names = [name for name in names if batch.samples or name not in batch.rows]
            with mx.autograd.record():
                distances = [self._distances(name, batch, context) for name in names]
            if distances:
                mx.autograd.backward(distances, [each.detach() for each in distances])  # the slope of d^2 / 2 is d

    def weights(self) -> list[dict[str, Array]]:
        return [{name: each.data(at).asnumpy() for name, each in self.by_name.items()} for at in self.contexts]

    def gradients(self) -> list[dict[str, Any]]:
        """Return each device's gradient buffers."""
        return [{name: each.grad(at) for name, each in self.trained.items()} for at in self.contexts]
