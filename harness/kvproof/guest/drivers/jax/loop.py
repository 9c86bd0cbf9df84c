"""The training loop of optax's tutorials, with orbax's checkpoints. A subclass says how the programs span devices."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from kvproof.guest import Batch, Part, Setup, Trainer, Unobservable, Window, World
from kvproof.guest.drivers.jax import job, optimizers
from kvproof.guest.drivers.jax.model import Model, model_of

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array

_KEPT_PROGRAMS = 64  # of each kind
_FEWEST_ROWS = 2  # so that batches of one and of two samples share their programs


@dataclass(frozen=True)
class Update:
    """A pure function that hands gradients to the optimizer."""

    rule: optimizers.Rule

    def __call__(self, weights: Any, state: Any, gradients: Any, passes: Any) -> tuple[Any, Any]:
        changes, state = self.rule.build(passes=passes).update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state


def reused(make: Callable[..., Any]) -> Callable[..., Any]:
    """Keep what a function returns, so that JAX compiles a program once for all scenarios that need it."""
    return functools.lru_cache(maxsize=_KEPT_PROGRAMS)(make)


@reused
def _compiled_update(rule: optimizers.Rule, structure: Any, shardings: tuple[Any, ...], donates: bool) -> Any:
    kept = jax.tree.unflatten(structure, shardings)
    return jax.jit(Update(rule), out_shardings=kept, donate_argnums=(0, 1) if donates else ())


@reused
def _compiled_step(gradients: Any, update: Any, donates: bool) -> Any:
    def step(weights: Any, state: Any, inputs: Any, divisor: Any, passes: Any) -> Any:
        loss, found = gradients(weights, inputs, divisor)
        return loss, update(weights, state, found, passes)

    return jax.jit(step, donate_argnums=(0, 1) if donates else ())


class Loop(Trainer):
    """Gradient and update are two programs, since scenarios share far more of those than of whole steps."""

    multi_steps = False  # `optax.MultiSteps` accumulates the micro-batches' gradients, where the loop would add them up

    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        job.allow(setup.dtype)
        self.tunings = frozenset(setup.tuning.split("+"))
        self.mesh = job.mesh_of(world.layout)
        self.model: Model = model_of(setup, world.layout)
        self.rule = optimizers.rule_of(setup, self._accumulation())
        self._specs = self.model.storage_specs()
        weights = {name: self.model.stored(values) for name, values in setup.starts[0].items()}
        if world.ranks > 1:
            weights = multihost_utils.broadcast_one_to_all(weights)
        optimizer = self.rule.build(rate=setup.optimizer.options["learning_rate"], max_norm=setup.clip_norm or 0.0)
        self.held, self.optimizer_state = self.place((weights, optimizer.init(weights)))
        self._gradients, self._update = self.gradient_program(), self.update_program()
        self._loss = 0.0

    def _accumulation(self) -> str:
        if not self.setup.accumulates or not (self.multi_steps or self.tunings & {"multi_steps", "one_program"}):
            return ""
        return "sum" if "summed_steps" in self.tunings else "mean"

    def gradient_program(self) -> Any:
        """Return a compiled function of (weights, inputs, divisor): the summed loss over divisor, and its gradients."""
        raise NotImplementedError

    def update_program(self) -> Any:
        shardings, structure = jax.tree.flatten(self.shardings((self.held, self.optimizer_state)))
        return _compiled_update(self.rule, structure, tuple(shardings), "donation" in self.tunings)

    def shardings(self, tree: Any) -> Any:
        """What belongs to a weight is split as that is. The rest is on every device."""

        def of_leaf(path: Any, _: Any) -> Any:
            return NamedSharding(self.mesh, self._specs.get(optimizers.path_names(path)[-1], PartitionSpec()))

        return jax.tree.map_with_path(of_leaf, tree)

    def place(self, tree: Any) -> Any:
        """Put whole weights, or optimizer state, on the devices."""
        return jax.tree.map(job.placed, tree, self.shardings(tree))

    def blocks(self, array: Any) -> list[tuple[Array, list[int]]]:
        """Return what each of this process's devices holds of an array, and its offsets."""
        shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
        return [(job.to_numpy(shard.data), [span.start or 0 for span in shard.index]) for shard in shards]

    def feed(self, inputs: Sequence[Any]) -> Any:
        """Make a global batch of those of this process's devices."""

        def of_leaf(spec: Any, *batches: Array) -> Any:
            sharding, devices = NamedSharding(self.mesh, spec), jax.local_devices()
            shape = (len(batches[0]) * self.world.replicas, *batches[0].shape[1:])
            places = sharding.addressable_devices_indices_map(shape)
            own = [batch[(slice(None), *places[device][1:])] for batch, device in zip(batches, devices)]
            return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(own, devices))

        return jax.tree.map(of_leaf, self.model.input_specs(), *inputs)

    def _rows(self, passes: Sequence[Sequence[Batch]]) -> int:
        rows = max(_FEWEST_ROWS, *(len(batch.samples) for batches in passes for batch in batches))
        return int(multihost_utils.process_allgather(np.int32(rows)).max()) if self.world.ranks > 1 else rows

    def step(self, window: Window) -> None:
        passes, rows = len(window.passes), self._rows(window.passes)
        fed = [self.feed([self.model.inputs(batch, rows) for batch in batches]) for batches in window.passes]
        if self.rule.accumulation or "one_program" in self.tunings:
            averaged = passes if self.rule.accumulation == "mean" else 1
            self._loss = sum(self._hand_over(inputs, window.terms / averaged, passes) for inputs in fed) / averaged
            return
        found = [jax.block_until_ready(self._gradients(self.held, inputs, float(window.terms))) for inputs in fed]
        self._loss = sum(self._number(loss) for loss, _ in found)
        gradients = functools.reduce(optax.tree.add, [each for _, each in found])
        self._keep(self._update(self.held, self.optimizer_state, gradients, 1))

    def _hand_over(self, inputs: Any, divisor: float, passes: int) -> float:
        """Give the optimizer the gradients of one micro-batch, and return its loss."""
        if "one_program" in self.tunings:
            whole = _compiled_step(self._gradients, self._update, "donation" in self.tunings)
            loss, after = whole(self.held, self.optimizer_state, inputs, divisor, passes)
        else:
            loss, gradients = self._gradients(self.held, inputs, divisor)
            after = self._update(self.held, self.optimizer_state, gradients, passes)
        self._keep(after)
        return self._number(loss)

    def _keep(self, after: Any) -> None:
        self.held, self.optimizer_state = jax.block_until_ready(after)

    def _number(self, array: Any) -> float:
        return float(self.blocks(array)[0][0])

    def _by_device(self, arrays: Mapping[str, tuple[str, Any]]) -> list[dict[str, Array | Part]]:
        """Each array comes with the name of the weight whose shape it has, or with any other name."""
        found: list[dict[str, Array | Part]] = [{} for _ in range(self.world.devices)]
        for label, (name, array) in arrays.items():
            for own, (values, offsets) in zip(found, self.blocks(array)):
                own[label] = self.model.part(name, values, offsets) if name in self.held else values
        return found

    def _in_state(self, key: str) -> dict[tuple[str, ...], Any]:
        return {path: leaf for path, leaf in optimizers.leaves(self.optimizer_state).items() if key in path}

    def weights(self) -> list[dict[str, Array | Part]]:
        return self._by_device({name: (owner, self.held[owner]) for name, owner in self.model.owners})

    def gradients(self) -> list[dict[str, Array | Part]]:
        return self._by_device({path[-1]: (path[-1], leaf) for path, leaf in self._in_state("seen_gradients").items()})

    def state(self) -> list[dict[str, Array | Part]]:
        ours = {"seen_gradients", "seen_norm", "max_norm"}
        kept = {path: leaf for path, leaf in optimizers.leaves(self.optimizer_state).items() if ours.isdisjoint(path)}
        return self._by_device({"/".join(path): (path[-1], leaf) for path, leaf in kept.items()})

    def counts(self) -> list[dict[str, int]]:
        counts = {"/".join(path): self.blocks(leaf) for path, leaf in self._in_state("count").items()}
        return [{name: int(own[n][0]) for name, own in counts.items()} for n in range(self.world.devices)]

    def learning_rate(self) -> float:
        (rate,) = [leaf for path, leaf in self._in_state("hyperparams").items() if path[-1] == "learning_rate"]
        return self._number(rate)

    def norm(self) -> float:
        if not self.rule.clips:
            raise Unobservable("the norm is taken only where the gradient is clipped by it")
        return self._number(*self._in_state("seen_norm").values())

    def loss(self) -> float:
        return self._loss

    def set_learning_rate(self, value: float) -> None:
        rate = self.place({"learning_rate": np.asarray(value, jax.numpy.dtype(self.setup.dtype))})
        self.optimizer_state = optax.tree.set(self.optimizer_state, **rate)

    def set_weights(self, name: str, values: Array) -> None:
        self.held = {**self.held, **self.place({dict(self.model.owners)[name]: self.model.stored(values)})}

    def checkpoint(self) -> dict[str, Any]:
        return {"weights": self.held, "state": self.optimizer_state}

    def adopt(self, checkpoint: Mapping[str, Any]) -> None:
        self.held, self.optimizer_state = checkpoint["weights"], checkpoint["state"]

    def save(self, path: str) -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(os.path.join(path, "orbax"), self.checkpoint(), force=True)

    def load(self, path: str) -> None:
        """Not strict, so that orbax fits a flat weight's padding to another number of devices."""
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, self.checkpoint())
        with ocp.StandardCheckpointer() as checkpointer:
            self.adopt(checkpointer.restore(os.path.join(path, "orbax"), shapes, strict=False))
