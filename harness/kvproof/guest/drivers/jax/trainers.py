"""JAX's three ways of spanning devices: the compiler's own partitioning, `shard_map` and `pmap`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kvproof.guest.drivers.jax import job
from kvproof.guest.drivers.jax.loop import Loop, Update, reused
from kvproof.guest.drivers.jax.model import Model
from kvproof.guest.drivers.jax.optimizers import Rule

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array


def _unchanged(value: Any) -> Any:
    return value


def _shardings(model: Model, specs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: NamedSharding(job.mesh_of(model.layout), spec) for name, spec in specs.items()}


def _differentiated(loss: Any, *, remat: bool) -> Any:
    return jax.value_and_grad(jax.checkpoint(loss) if remat else loss)


def _jitted(model: Model, gradients: Any) -> Any:
    everywhere = NamedSharding(job.mesh_of(model.layout), PartitionSpec())
    return jax.jit(gradients, out_shardings=(everywhere, _shardings(model, model.storage_specs())))


@reused
def _by_compiler(model: Model, remat: bool) -> Any:
    def loss(weights: Any, inputs: Any, divisor: Any) -> Any:
        # Within a program, parts may be uneven.
        weights = jax.lax.with_sharding_constraint(weights, _shardings(model, model.compute_specs(by_hand=False)))
        return model.loss(weights, inputs, _unchanged) / divisor

    return _jitted(model, _differentiated(loss, remat=remat))


class Jit(Loop):
    """The program is that of one device. XLA adds the collectives that the shardings call for."""

    def gradient_program(self) -> Any:
        return _by_compiler(self.model, "remat" in self.tunings)


class JitWithMultiSteps(Jit):
    multi_steps = True


@reused
def _by_hand(model: Model, remat: bool, outside: bool) -> Any:
    def loss(weights: Any, inputs: Any, divisor: Any) -> Any:
        own = model.loss(weights, inputs, functools.partial(jax.lax.psum, axis_name="tensor"))
        return jax.lax.psum(own / divisor, job.READING)

    specs, whole = model.compute_specs(by_hand=True), PartitionSpec()
    mapped = functools.partial(
        jax.shard_map, mesh=job.mesh_of(model.layout), in_specs=(specs, model.input_specs(), whole)
    )
    if outside:
        return _jitted(model, _differentiated(mapped(loss, out_specs=whole), remat=remat))
    return _jitted(model, mapped(_differentiated(loss, remat=remat), out_specs=(whole, specs)))


class ShardMap(Loop):
    """Each device computes its part of the loss. The gradients' collectives come from transposing its `psum`s.

    The update stays outside `shard_map`, within which optax would take the norm of one part.
    """

    def gradient_program(self) -> Any:
        return _by_hand(self.model, "remat" in self.tunings, "grad_outside" in self.tunings)


@reused
def _mapped_gradients(model: Model, remat: bool) -> Any:
    def loss(weights: Any, inputs: Any, divisor: Any) -> Any:
        return model.loss(weights, inputs, _unchanged) / (divisor / model.layout.data)

    def gradients(weights: Any, inputs: Any, divisor: Any) -> Any:
        return jax.lax.pmean(_differentiated(loss, remat=remat)(weights, inputs, divisor), "data")

    return jax.pmap(gradients, "data", in_axes=(0, 0, None))


@reused
def _mapped_update(rule: Rule, donates: bool) -> Any:
    return jax.pmap(Update(rule), in_axes=(0, 0, 0, None), donate_argnums=(0, 1) if donates else ())


class Pmap(Loop):
    """Every array has a first axis with a copy for each device. A checkpoint holds the first copy."""

    def gradient_program(self) -> Any:
        return _mapped_gradients(self.model, "remat" in self.tunings)

    def update_program(self) -> Any:
        return _mapped_update(self.rule, "donation" in self.tunings)

    def place(self, tree: Any) -> Any:
        return self.feed([tree] * self.world.devices)

    def feed(self, inputs: Sequence[Any]) -> Any:
        sharding = NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
        return jax.tree.map(lambda *copies: job.placed(np.stack(copies), sharding), *inputs)

    def blocks(self, array: Any) -> list[tuple[Array, list[int]]]:
        return [(values[0], offsets[1:]) for values, offsets in super().blocks(array)]

    def checkpoint(self) -> dict[str, Any]:
        first = jax.tree.map(lambda copies: np.asarray(copies)[0], super().checkpoint())
        return dict(super().place(first))

    def adopt(self, checkpoint: Mapping[str, Any]) -> None:
        super().adopt(self.place(checkpoint))
