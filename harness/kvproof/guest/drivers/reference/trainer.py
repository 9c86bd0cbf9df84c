"""Training scenarios on a kvref Trainer. kvref has no loop of its own, so this is the one that a user would write."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import numpy as np

import kvref
from kvproof.guest import Setup, Trainer, Window, World
from kvproof.guest.drivers.reference.values import card_of, optimizer_of, plain, typed

if TYPE_CHECKING:
    from kvproof.guest.protocol.training_scenario import Parameter
    from kvproof.guest.recipes import Array
    from kvproof.guest.workload import Batch, Dataset, Saw

_TUNINGS: dict[str, dict[str, Any]] = {"": {}, "unfused": {"fuse_size_mb": 1e-6}, "split": {"big_array_bound": 4}}


def over_workers(world: World, values: Sequence[float]) -> list[float]:
    """Add up each value over the workers."""
    totals = np.array(values, "float64")
    if world.ranks > 1:
        with kvref.create("dist_sync") as store:
            store.init(0, totals)
            store.pushpull(0, totals, out=totals)
    return [float(total) for total in totals]


class ReferenceTrainer(Trainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        self._devices = kvref.devices(world.devices + setup.shifted)[setup.shifted :]
        trained = "add" if setup.accumulates or any(each.tied_to for each in setup.parameters) else "write"
        own = {each.name: self._parameter(each, trained) for each in setup.parameters if not each.tied_to}
        self._parameters = {each.name: own[each.tied_to or each.name] for each in setup.parameters}
        previous = setup.previous.trainer.optimizer if isinstance(setup.previous, ReferenceTrainer) else None
        self.trainer: kvref.Trainer = kvref.Trainer(
            list(self._parameters.values()),
            previous or optimizer_of(setup.optimizer, multi_precision=setup.multi_precision),
            kvstore=world.kvstore.upper() if setup.capitals else world.kvstore,
            compression_params={"type": "2bit", "threshold": setup.compression} if setup.compression else None,
            update_on_kvstore=setup.update_on_kvstore,
            max_grad_norm=setup.clip_norm,
            skip_nonfinite=setup.skip_nonfinite,
            settings=_TUNINGS[setup.tuning],
        )
        self._report = kvref.StepReport(None, False)
        self._samples = 1
        self._seen: list[tuple[Batch, dict[str, Array]]] = []

    def _parameter(self, spec: Parameter, trained: str) -> kvref.Parameter:
        parameter = kvref.Parameter(
            spec.name,
            typed(self.setup.starts[0][spec.name], self.setup.dtype),
            self._devices,
            grad_req="null" if spec.role in ("frozen", "buffer") else trained,
            lr_mult=spec.lr_mult,
            wd_mult=spec.wd_mult,
            grad_stype="row_sparse" if spec.role == "sparse" else None,
        )
        for device, starts in zip(self._devices[1:], self.setup.starts[1:]):
            parameter.data(device)[...] = kvref.array(starts[spec.name], device, self.setup.dtype)
        return parameter

    def _weights_on(self, device: kvref.Device) -> dict[str, Array]:
        return {name: plain(parameter.data(device)) for name, parameter in self._parameters.items()}

    def backward(self, device: kvref.Device, batch: Batch) -> None:
        weights = self._weights_on(device)
        self._seen.append((batch, weights))
        for name in batch.targets:
            gradient: Any = batch.gradient(name, weights[name])
            if name in batch.rows:
                rows = np.unique(batch.rows[name])
                gradient = kvref.RowSparse(rows, kvref.array(gradient[rows], device), gradient.shape)
            self._parameters[name].set_grad(gradient, device)

    def step(self, window: Window) -> None:
        self._samples, self._seen = window.samples, []
        for batches in window.passes:
            for device, batch in zip(self._devices, batches):
                self.backward(device, batch)
        self._report = self.trainer.step(window.samples, ignore_stale_grad=self.setup.leaves_unused)

    def step_again(self, window: Window) -> None:
        self.trainer.step(window.samples)

    def run_out(self, windows: list[Window]) -> None:
        for window in windows:
            for device, batch in zip(self._devices, window.passes[0]):
                if batch.samples:
                    self.backward(device, batch)
            self.trainer.step(window.samples, ignore_stale_grad=True)

    def weights(self) -> list[dict[str, Array]]:
        return [self._weights_on(device) for device in self._devices]

    def gpus_used(self) -> list[int | None]:
        return [card_of(each) for each in next(iter(self._parameters.values())).list_data()]

    def _trained(self) -> list[kvref.Parameter]:
        return [each for each in self._parameters.values() if each.grad_req != "null"]

    def gradients(self) -> list[dict[str, Array]]:
        seen = [] if self.trainer.update_on_kvstore else self._trained()
        return [{each.name: plain(each.grad(device)) / self._samples for each in seen} for device in self._devices]

    def _states(self, device: kvref.Device) -> dict[str, kvref.optimizer.State]:
        return {each.name: self.trainer.optimizer_state(each, device) for each in self._trained()}

    def counts(self) -> list[dict[str, int]]:
        shared = {"num_update": self.trainer.num_update}
        return [{**shared, **{name: s.step for name, s in self._states(device).items()}} for device in self._devices]

    def state(self) -> list[dict[str, Array]]:
        return [
            {
                f"{name}.{part}": plain(array)
                for name, s in self._states(device).items()
                for part, array in s.arrays.items()
            }
            for device in self._devices
        ]

    def placement(self) -> dict[str, str]:
        store = self.trainer.kvstore
        try:
            holds_state = store is not None and store.optimizer_state(self._trained()[0].name) is not None
        except kvref.KVRefError:
            holds_state = False
        signs = {"update_on_kvstore": self.trainer.update_on_kvstore, "who holds the optimizer's state": holds_state}
        return {sign: "store" if on_store else "worker" for sign, on_store in signs.items()}

    def learning_rate(self) -> float:
        return self.trainer.learning_rate

    def norm(self) -> float:
        assert self._report.grad_norm is not None
        return self._report.grad_norm

    def loss(self) -> float:
        own = sum(batch.loss(weights) for batch, weights in self._seen)
        return over_workers(self.world, [own])[0] / self._samples

    def set_learning_rate(self, value: float) -> None:
        self.trainer.set_learning_rate(value)

    def set_weights(self, name: str, values: Array) -> None:
        self._parameters[name].set_data(values)

    def save(self, path: str, extra: Any = None) -> None:
        if self.world.rank == 0:
            self.trainer.save_checkpoint(os.path.join(path, "run.safetensors"), extra=extra)
        over_workers(self.world, [0.0])  # nobody steps on while rank 0 reads the servers' state

    def load(self, path: str) -> Any:
        return self.trainer.load_checkpoint(os.path.join(path, "run.safetensors"))

    def samplers(self, dataset: Dataset) -> list[kvref.ShardSampler]:
        first, remainder = self.world.rank * self.world.devices, "drop" if dataset.drop_last else "pad"
        return [
            kvref.ShardSampler(
                dataset.samples, self.world.replicas, shard, shuffle=dataset.shuffle, remainder=remainder
            )
            for shard in range(first, first + self.world.devices)
        ]

    def _fit(self, dataset: Dataset, samplers: list[kvref.ShardSampler], saw: Saw, done: Callable[[], None]) -> None:
        size = dataset.batch_size
        for epoch in range(samplers[0].epoch, dataset.epochs):
            for sampler in samplers:
                sampler.set_epoch(epoch)
            length = len(samplers[0]) - len(samplers[0]) % size * dataset.drop_last
            shards = [islice(sampler, length) for sampler in samplers]
            passes = ([list(islice(shard, size)) for shard in shards] for _ in range(0, length, size))
            while True:
                window = list(islice(passes, dataset.accumulation))
                if not window:
                    break
                for batches in window:
                    for device, samples in enumerate(batches):
                        saw(epoch, device, samples)
                total = self.world.replicas * sum(len(batches[0]) for batches in window)
                self.step(Window([[dataset.batch(samples) for samples in batches] for batches in window], total))
                done()

    def fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None]) -> None:
        self._fit(dataset, self.samplers(dataset), saw, done)

    def fit_and_save(self, dataset: Dataset, saw: Saw, after: int, path: str) -> None:
        samplers, updates = self.samplers(dataset), count(1)

        def done() -> None:
            if next(updates) == after:
                self.save(path, samplers[0].state_dict())

        self._fit(dataset, samplers, saw, done)

    def fit_from(self, dataset: Dataset, saw: Saw, path: str) -> None:
        samplers, position = self.samplers(dataset), self.load(path)
        for sampler in samplers:
            sampler.load_state_dict(position)
        self._fit(dataset, samplers, saw, lambda: None)

    def evaluate(self, dataset: Dataset) -> float:
        loss, seen = 0.0, 0
        for device, sampler in zip(self._devices, self.samplers(dataset)):
            real = len(sampler) - sampler.num_padded
            loss, seen = loss + dataset.batch(list(sampler)[:real]).loss(self._weights_on(device)), seen + real
        loss, samples = over_workers(self.world, [loss, seen])
        return loss / samples

    def close(self) -> None:
        self.trainer.close()
