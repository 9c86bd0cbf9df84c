"""Training with `paddle.DataParallel`, directly and through `fleet`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.distributed import fleet

from kvproof.guest import Batch, Dataset, Setup, Trainer, Window, World
from kvproof.guest.drivers.paddle import optimizers
from kvproof.guest.drivers.paddle.model import Model, card_of, to_numpy

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array
    from kvproof.guest.workload import Saw

TUNINGS = ("tiny_buckets", "find_unused", "sync_every_pass", "zero_in_place")
_TINY_MB = 1e-5


class DataParallel(Trainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        np.random.seed(world.rank)  # forked ranks would agree on a shuffle even if the sampler did not see to it
        # Optimizer state is saved under generated names, which must come out as they would in a new process.
        with paddle.utils.unique_name.guard():
            self.model = Model(setup)
        self.scheduler = optimizers.scheduler(setup)
        optimizer = optimizers.build(setup, self.model.parameters(), self.scheduler)
        self.wrapped, self.optimizer = self.wrap(optimizer, setup.leaves_unused or setup.tuning == "find_unused")
        self._gradients: dict[str, Array] = {}
        self._rate = math.nan

    def wrap(self, optimizer: Any, find_unused: bool) -> tuple[Any, Any]:
        options: dict[str, Any] = {"find_unused_parameters": True} if find_unused else {}
        if self.setup.tuning == "tiny_buckets":
            options.update(comm_buffer_size=_TINY_MB, last_comm_buffer_size=_TINY_MB)
        return paddle.DataParallel(self.model, **options), optimizer

    def step(self, window: Window) -> None:
        self._learn([batches[0] for batches in window.passes], window.samples / self.world.ranks)

    def _learn(self, batches: Sequence[Batch], samples_per_rank: float) -> None:
        # On one device, fleet hands back the bare model, which has nothing to put off.
        put_off = self.setup.tuning != "sync_every_pass" and hasattr(self.wrapped, "no_sync")
        with self.wrapped.no_sync() if put_off else contextlib.nullcontext():
            for batch in batches[:-1]:
                (self.wrapped(batch) / samples_per_rank).backward()
        (self.wrapped(batches[-1]) / samples_per_rank).backward()
        gradients = {name: each.grad for name, each in self.model.tensors().items()}
        self._gradients = {name: to_numpy(each) for name, each in gradients.items() if each is not None}
        self._rate = self.optimizer.get_lr()
        self._update()
        self.optimizer.clear_grad(set_to_zero=self.setup.tuning == "zero_in_place")
        if self.scheduler is not None:
            self.scheduler.step()

    def _update(self) -> None:
        with paddle.utils.unique_name.guard():  # the state is named in the first step
            self.optimizer.step()

    def step_again(self, window: Window) -> None:
        self._update()

    def fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None]) -> None:
        sampler = paddle.io.DistributedBatchSampler(
            range(dataset.samples), dataset.batch_size, shuffle=dataset.shuffle, drop_last=dataset.drop_last
        )
        for epoch in range(dataset.epochs):
            sampler.set_epoch(epoch)
            served = list(sampler)
            for first in range(0, len(served), dataset.accumulation):
                window = served[first : first + dataset.accumulation]
                for samples in window:
                    saw(epoch, 0, samples)
                self._learn([dataset.batch(samples) for samples in window], sum(map(len, window)))
                done()

    def set_learning_rate(self, value: float) -> None:
        self.optimizer.set_lr(float(value))

    def set_weights(self, name: str, values: Array) -> None:
        self.model.tensors()[name].set_value(values.astype(self.setup.dtype))

    def save(self, path: str) -> None:
        if self.world.rank == 0:
            paddle.save(self.wrapped.state_dict(), os.path.join(path, "model.pdparams"))
            paddle.save(self.optimizer.state_dict(), os.path.join(path, "optimizer.pdopt"))
        if self.world.ranks > 1:
            paddle.distributed.barrier()

    def load(self, path: str) -> None:
        self.wrapped.set_state_dict(paddle.load(os.path.join(path, "model.pdparams")))
        self.optimizer.set_state_dict(paddle.load(os.path.join(path, "optimizer.pdopt")))

    def weights(self) -> list[dict[str, Array]]:
        return [{name: to_numpy(tensor) for name, tensor in self.model.tensors().items()}]

    def gpus_used(self) -> list[int | None]:
        return [card_of(self.model.holders[0].weight)]

    def gradients(self) -> list[dict[str, Array]]:
        clipped = self.setup.clip_norm is not None  # inside the optimizer, where the result cannot be seen
        return [{} if clipped else self._gradients]

    def state(self) -> list[dict[str, Array]]:
        held = self.optimizer.state_dict().items()
        return [{name: to_numpy(value) for name, value in held if isinstance(value, paddle.Tensor)}]

    def counts(self) -> list[dict[str, int]]:
        # Adam keeps no count as such, but beta1 to the power of the next update's number.
        beta = self.setup.optimizer.options.get("beta1", optimizers.DEFAULTS["adam"]["beta1"])
        powers = {name: value.item() for name, value in self.state()[0].items() if "beta1_pow" in name}
        counts = {name: round(math.log(power, beta)) - 1 for name, power in powers.items() if power > 0}
        if self.scheduler is not None:
            counts["scheduler"] = self.scheduler.last_epoch
        return [counts]

    def learning_rate(self) -> float:
        return self._rate


class Fleet(DataParallel):
    def wrap(self, optimizer: Any, find_unused: bool) -> tuple[Any, Any]:
        strategy = fleet.DistributedStrategy()
        if find_unused:
            strategy.find_unused_parameters = True
        if self.setup.tuning == "tiny_buckets":
            strategy.fuse_grad_size_in_MB = 0
            strategy.last_comm_group_size_MB = _TINY_MB
        fleet.init(is_collective=True, strategy=strategy)  # the job is joined, so this only sets the strategy
        return fleet.distributed_model(self.model), fleet.distributed_optimizer(optimizer)
