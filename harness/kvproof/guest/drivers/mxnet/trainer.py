"""Training scenarios, on Gluon's Trainer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import mxnet as mx
import numpy as np

from kvproof.guest import Setup, Trainer, Unobservable, Window, World
from kvproof.guest.drivers.mxnet import arrays, job, optimizers
from kvproof.guest.drivers.mxnet.network import Network

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array

# What MXNet says, clearly and before anything changes, that it cannot do: words of its error -> the reason to skip.
_LIMITS = {
    "Possible change in the `batch_size`": "MXNet refuses a change of batch size while its servers update",
    "Cannot save states for distributed": "MXNet refuses to save an optimizer that is on its servers",
    "Cannot reset distributed KVStore": "MXNet refuses to assign a weight that its servers update",
    "when sparse gradients are present": "MXNet refuses to update on the workers with distributed sparse gradients",
    "allreduce_grads() when parameters are updated on kvstore": "MXNet gives no summed gradient when the store updates",
}


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError, UserWarning, ValueError) as error:
        for words, reason in _LIMITS.items():
            if words in str(error):
                raise Unobservable(reason) from error
        raise


def _flatten(name: str, state: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(state, (tuple, list)):
        for position, part in enumerate(state):
            yield from _flatten(f"{name}.{position}", part)
    elif state is not None:
        yield name, state.asnumpy()


class GluonTrainer(Trainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        if setup.accumulates and any(each.role == "sparse" for each in setup.parameters):
            raise Unobservable("MXNet refuses to accumulate a sparse embedding's gradient")
        job.require_unjoined()
        self._network = Network(setup, arrays.contexts(world, shifted=setup.shifted))
        self._splits_step = setup.clip_norm is not None or setup.tuning == "split-step"
        self._samples = setup.samples
        self._own_gradients: dict[str, Any] = {}
        self._handed_gradients: list[dict[str, Any]] = []
        self._norm = float("nan")
        self._trainer = self._build()
        # Gluon sets its store up inside the first step. Leave it there only where the scenario asks for no wait.
        self._is_set_up = setup.wait or "async" in world.kvstore
        if self._is_set_up:
            self._set_up()

    def gpus_used(self) -> list[int | None]:
        return [arrays.card_of(each) for each in next(iter(self._network.by_name.values())).list_data()]

    def _build(self) -> Any:
        setup, kvstore = self.setup, self.world.kvstore
        flag = setup.update_on_kvstore
        if flag is None and self._splits_step:
            flag = False
        # Given a name and one device, Gluon makes no store, and so cannot compress. It keeps one that it is handed.
        as_object = setup.tuning == "store-object" or (setup.compression is not None and self.world.replicas == 1)
        if setup.capitals:
            kvstore = kvstore.upper()
        optimizer, options = setup.optimizer.name, optimizers.arguments(setup.optimizer)
        if setup.multi_precision:
            options["multi_precision"] = True
        if isinstance(setup.previous, GluonTrainer):
            optimizer, options = setup.previous.optimizer, {}
        return mx.gluon.Trainer(
            self._network.parameters,
            optimizer,
            options,
            kvstore=mx.kv.create(kvstore) if as_object else kvstore,
            compression_params=None if setup.compression is None else optimizers.two_bit(setup.compression),
            update_on_kvstore=flag,
        )

    def _set_up(self) -> None:
        """Run the first step as far as its set-up goes, which no public call does alone, and wait for that."""
        with _within_limits(), mock.patch.multiple(self._trainer, _allreduce_grads=_nothing, _update=_nothing):
            self._trainer.step(self._samples)
        self._confirm_store()
        mx.nd.waitall()

    def _confirm_store(self) -> None:
        self._is_set_up = True
        if self._trainer._kvstore is not None:
            job.confirm(self._trainer._kvstore, self.world)

    @property
    def optimizer(self) -> Any:
        return self._trainer._optimizer  # `load_states` replaces it

    def step(self, window: Window) -> None:
        if self.setup.accumulates or self.setup.leaves_unused:
            self._network.parameters.zero_grad()
        for batches in window.passes:
            self._network.backward(batches)
        name, gradient = next(iter(self._network.gradients()[0].items()))
        self._own_gradients = {name: gradient.copy()}
        self.step_again(window)
        if not self._is_set_up:
            self._confirm_store()
        if "async" in self.world.kvstore:
            mx.nd.waitall()  # the next rank's turn begins when this returns

    def step_again(self, window: Window) -> None:
        self._samples = window.samples
        with _within_limits(), mock.patch.object(self._trainer, "_update", self._note_and_update):
            if not self._splits_step:
                self._trainer.step(window.samples, ignore_stale_grad=self.setup.leaves_unused)
                return
            self._trainer.allreduce_grads()
            if self.setup.clip_norm is not None:
                limit = self.setup.clip_norm * window.samples  # the gradients are still sums
                norms = [mx.gluon.utils.clip_global_norm([*each.values()], limit) for each in self._network.gradients()]
                self._norm = float(norms[0]) / window.samples
            self._trainer.update(window.samples, ignore_stale_grad=self.setup.leaves_unused)

    def _note_and_update(self, ignore_stale_grad: bool) -> None:
        """Copy the summed gradients before they are used, since an optimizer may work in their buffers."""
        self._handed_gradients = [{name: at.copy() for name, at in each.items()} for each in self._network.gradients()]
        type(self._trainer)._update(self._trainer, ignore_stale_grad)

    def _updates_on_store(self) -> bool:
        """Ask through the public API. Between steps no gradient is fresh, so the call changes nothing."""
        try:
            self._trainer.update(self._samples, ignore_stale_grad=True)
        except AssertionError:
            return True
        return False

    def placement(self) -> dict[str, str]:
        if self.world.replicas == 1 and self._trainer._kvstore is None:
            raise Unobservable("Gluon makes no store for one device, so there is only one place to update")
        on_store = {
            "Trainer.update()": self._updates_on_store(),
            "the devices' own updaters": not any(updater.states for updater in self._trainer._updaters),
        }
        if self.world.replicas > 1:
            ((name, own),) = self._own_gradients.items()
            now = self._handed_gradients[0][name].asnumpy()
            # A distributed store may leave the weight that it pulled in the buffer that was pushed.
            unreduced = (own.asnumpy(), self.weights()[0][name])
            on_store["the devices' gradients"] = any(np.array_equal(now, each) for each in unreduced)
        return {evidence: "store" if seen else "worker" for evidence, seen in on_store.items()}

    def weights(self) -> list[dict[str, Array]]:
        return self._network.weights()

    def gradients(self) -> list[dict[str, Array]]:
        if self._updates_on_store():
            return [{} for _ in self._network.contexts]
        scale = self.optimizer.rescale_grad
        return [
            {name: gradient.asnumpy().astype(np.float64) * scale for name, gradient in each.items()}
            for each in self._handed_gradients
        ]

    def counts(self) -> list[dict[str, int]]:
        on_servers = "dist" in self.world.kvstore and self._updates_on_store()
        return [{} if on_servers else {"num_update": self.optimizer.num_update} for _ in self._network.contexts]

    def state(self) -> list[dict[str, Array]]:
        names = [each.name for each in self._trainer._params]
        return [
            dict(part for key, state in updater.states.items() for part in _flatten(names[key], state))
            for updater in self._trainer._updaters
        ]

    def learning_rate(self) -> float:
        return float(self._trainer.learning_rate)

    def norm(self) -> float:
        return self._norm

    def set_learning_rate(self, value: float) -> None:
        self._trainer.set_learning_rate(value)

    def set_weights(self, name: str, values: Array) -> None:
        with _within_limits():
            self._network.by_name[name].set_data(arrays.to_device(values, self.setup.dtype, mx.cpu()))

    def save(self, path: str) -> None:
        with _within_limits():
            self._trainer.save_states(os.path.join(path, f"states-{self.world.rank}"))
        self._network.parameters.save(os.path.join(path, f"weights-{self.world.rank}"))

    def load(self, path: str) -> None:
        with _within_limits():
            self._network.parameters.load(os.path.join(path, "weights-0"), ctx=self._network.contexts)
            self._trainer.load_states(os.path.join(path, "states-0"))

    def close(self) -> None:
        mx.nd.waitall()


def _nothing(*_: object) -> None:
    pass
