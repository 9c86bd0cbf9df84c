"""The two models as pure functions, and how a mesh splits their weights and batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from kvproof.guest import Batch, Layout, Part, Setup
from kvproof.guest.drivers.jax.job import READING
from kvproof.guest.protocol.training_scenario import IGNORED, NORM_EPSILON

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array

    Join = Callable[[Any], Any]  # adds up partial results over the tensor axis, where the compiler does not

# For each weight of a layer, the dimension that the tensor axis splits.
_TENSOR_DIMENSIONS = {"embedding": (0,), "head": (0,), "mlp": (0, 0, 1, None), "experts": (0,)}


def _padded(values: Array, *shape: int) -> Array:
    whole = np.zeros((*shape, *values.shape[len(shape) :]), values.dtype)
    whole[tuple(map(slice, values.shape))] = values
    return whole


@dataclass(frozen=True)
class Model:
    """All that a compiled program depends on, so that scenarios with equal models share it."""

    layout: Layout
    dtype: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of each weight, by its first name
    owners: tuple[tuple[str, str], ...]  # each name, and the weight that it stands for

    def stored(self, values: Array) -> Array:
        """Return a weight in the form in which devices hold it."""
        return values.astype(jnp.dtype(self.dtype))

    def part(self, name: str, values: Array, offsets: Sequence[int]) -> Part:
        """Say where a block of a stored weight lies in the scenario's."""
        return Part(values, offsets, dict(self.shapes)[name])

    def storage_specs(self) -> dict[str, Any]:
        """Return how each weight is split between steps, where JAX takes only even parts."""
        raise NotImplementedError

    def compute_specs(self, *, by_hand: bool) -> dict[str, Any]:
        """Return how each weight is split while it is used. `by_hand`: only as far as `loss` joins the parts itself."""
        raise NotImplementedError

    def inputs(self, batch: Batch, rows: int) -> dict[str, Any]:
        """Return a batch as so many rows, with a mask for those that count: every device's arrays have one shape."""
        raise NotImplementedError

    def input_specs(self) -> dict[str, Any]:
        raise NotImplementedError

    def loss(self, weights: Mapping[str, Any], inputs: Mapping[str, Any], join: Join) -> Any:
        """Return the summed loss."""
        raise NotImplementedError


@dataclass(frozen=True)
class Quadratic(Model):
    """No device count divides its shapes, so each weight is stored flat, and padded with zeros."""

    def _length(self, size: int) -> int:
        return size + -size % self.layout.length("shard", "tensor")

    def stored(self, values: Array) -> Array:
        return _padded(super().stored(values).ravel(), self._length(values.size))

    def part(self, name: str, values: Array, offsets: Sequence[int]) -> Part:
        left = max(0, math.prod(dict(self.shapes)[name]) - offsets[0])
        return super().part(name, values[:left], offsets)

    def storage_specs(self) -> dict[str, Any]:
        return {name: PartitionSpec(("tensor", "shard")) for name, _ in self.shapes}

    def compute_specs(self, *, by_hand: bool) -> dict[str, Any]:
        return {name: PartitionSpec("tensor") for name, _ in self.shapes}

    def _stacks(self) -> dict[int, list[tuple[str, str]]]:
        """Return each name with its weight, by size. The loss stacks those, since hundreds compile slowly."""
        stacks: dict[int, list[tuple[str, str]]] = {}
        shapes = dict(self.shapes)
        for name, owner in self.owners:
            stacks.setdefault(math.prod(shapes[owner]), []).append((name, owner))
        return stacks

    def inputs(self, batch: Batch, rows: int) -> dict[str, Any]:
        targets, masks, samples = {}, {}, len(batch.samples)
        for size, uses in self._stacks().items():
            targets[size] = np.zeros((rows, len(uses), self._length(size)), jnp.dtype(self.dtype))
            masks[size] = np.zeros((rows, len(uses), 1), bool)
            for number, (name, _) in enumerate(uses):
                if name in batch.targets:
                    targets[size][:samples, number, :size] = batch.targets[name].reshape(samples, size)
                    masks[size][:samples, number] = True
        return {"targets": targets, "mask": masks}

    def input_specs(self) -> dict[str, Any]:
        return {
            "targets": dict.fromkeys(self._stacks(), PartitionSpec(READING, None, "tensor")),
            "mask": dict.fromkeys(self._stacks(), PartitionSpec(READING)),
        }

    def loss(self, weights: Mapping[str, Any], inputs: Mapping[str, Any], join: Join) -> Any:
        total = 0
        for size, uses in self._stacks().items():
            stack, targets = jnp.stack([weights[owner] for _, owner in uses]), inputs["targets"][size]
            terms = optax.losses.l2_loss(jnp.broadcast_to(stack, targets.shape), targets)
            total += terms.sum(where=inputs["mask"][size])
        return join(total)


@dataclass(frozen=True)
class Network(Model):
    layers: tuple[tuple[str, tuple[str, ...]], ...]  # each one's form and weights
    loss_form: str

    def _tensor_axes(self, *forms: str) -> dict[str, list[str | None]]:
        axes: dict[str, list[str | None]] = {name: [None] * len(shape) for name, shape in self.shapes}
        for form, names in self.layers:
            for name, dimension in zip(names, _TENSOR_DIMENSIONS[form] if form in forms else ()):
                if dimension is not None:
                    axes[name][dimension] = "tensor"
        return axes

    def storage_specs(self) -> dict[str, Any]:
        """The shard axis takes the first free dimension that it divides. What an axis does not divide stays whole."""
        specs, wanted, tensor = {}, self._tensor_axes(*_TENSOR_DIMENSIONS), self.layout.tensor
        for name, shape in self.shapes:
            axes = [axis if tensor > 1 and size % tensor == 0 else None for axis, size in zip(wanted[name], shape)]
            free = [n for n, size in enumerate(shape) if axes[n] is None and size % self.layout.shard == 0]
            if free:
                axes[free[0]] = "shard"
            specs[name] = PartitionSpec(*axes)
        return specs

    def compute_specs(self, *, by_hand: bool) -> dict[str, Any]:
        wanted = self._tensor_axes("mlp") if by_hand else self._tensor_axes(*_TENSOR_DIMENSIONS)
        return {name: PartitionSpec(*axes) for name, axes in wanted.items()}

    def inputs(self, batch: Batch, rows: int) -> dict[str, Any]:
        texts = {name: batch.texts[name].astype(np.int32) for name in ("tokens", "routes", "labels")}
        texts.update(targets=batch.texts["targets"].astype(jnp.dtype(self.dtype)), mask=texts["labels"] != IGNORED)
        return {name: _padded(values, rows) for name, values in texts.items()}

    def input_specs(self) -> dict[str, Any]:
        return dict.fromkeys(("tokens", "routes", "labels", "targets", "mask"), PartitionSpec(READING))

    def loss(self, weights: Mapping[str, Any], inputs: Mapping[str, Any], join: Join) -> Any:
        x = inputs["tokens"]
        for form, names in self.layers:
            x = _layer(form, [weights[name] for name in names], x, inputs["routes"], join)
        return _position_losses(self.loss_form, x, inputs).sum(where=inputs["mask"])


def _layer(form: str, weights: Sequence[Any], x: Any, routes: Any, join: Join) -> Any:
    if form == "mlp":
        column, column_bias, row, row_bias = weights
        return x + join(jax.nn.relu(x @ column.T + column_bias) @ row.T) + row_bias
    (weight,) = weights
    if form == "embedding":
        return weight[x]
    if form == "head":
        return x @ weight.T
    if form == "experts":
        return x + jnp.einsum("blij,blj->bli", weight[routes], x)
    if form == "norm":
        x = x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + NORM_EPSILON)
    return x * weight


def _position_losses(form: str, outputs: Any, inputs: Mapping[str, Any]) -> Any:
    targets = inputs["targets"]
    if form == "cross_entropy":
        labels = jnp.where(inputs["mask"], inputs["labels"], 0)
        return optax.losses.softmax_cross_entropy_with_integer_labels(outputs, labels)
    if form == "log_softmax":
        return -optax.losses.softmax_cross_entropy(outputs, targets)
    if form == "mse":
        return optax.losses.squared_error(outputs, targets).mean(-1)
    if form == "huber":
        return optax.losses.huber_loss(outputs, targets).mean(-1)
    return (outputs * targets).sum(-1)


def model_of(setup: Setup, layout: Layout) -> Model:
    shapes = tuple((each.name, tuple(each.start.shape)) for each in setup.parameters if not each.tied_to)
    owners = {each.name: each.tied_to or each.name for each in setup.parameters}
    if setup.network is None:
        return Quadratic(layout, setup.dtype, shapes, tuple(owners.items()))
    layers = tuple((layer.form, tuple(owners[name] for name in layer.weights)) for layer in setup.network.layers)
    return Network(layout, setup.dtype, shapes, tuple(owners.items()), layers, setup.network.loss)
