"""The model and optimizer that a library is handed, and what can be observed of them whoever owns the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from kvproof.guest import Batch, Dataset, Setup, Trainer, Unobservable, Window, World
from kvproof.guest.drivers.torch import job, optimizers, release
from kvproof.guest.drivers.torch.model import Model, inputs

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array

DDP_TUNINGS: dict[str, dict[str, Any]] = {
    "small_buckets": {"bucket_cap_mb": 1e-5},  # each parameter gets a bucket of its own
    "bucket_views": {"gradient_as_bucket_view": True},
}


def tensors(batch: Batch) -> dict[str, Any]:
    """Return a batch on the host, for the library to move. Its `labels` are the samples' numbers."""
    return {**inputs(batch), "labels": torch.tensor(batch.samples)}


def own_batches(windows: list[Window], *, copies: int) -> list[Batch]:
    """Return this rank's batches in order, each `copies` times: a sampler deals items out to the ranks in turn."""
    return [batches[0] for window in windows for batches in window.passes for _ in range(copies)]


def only_batch(items: list[Batch]) -> dict[str, Any]:
    """Collate for a loader whose items are whole batches, served one at a time."""
    (batch,) = items
    return tensors(batch)


def sampled(source: Dataset, **changes: Any) -> Any:
    """Return the loader that a user writes for one device. Sharding it is the library's job."""
    options = {
        "dataset": range(source.samples),
        "batch_size": source.batch_size,
        "shuffle": source.shuffle,
        "drop_last": source.drop_last,
        "collate_fn": lambda samples: tensors(source.batch(samples)),
    }
    return DataLoader(**{**options, **changes})


class LibraryTrainer(Trainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        torch.manual_seed(world.rank)  # forked ranks would agree on a shuffle even if the library did not see to it
        self.model = Model(setup).to(job.device(world))  # first, since Adagrad makes its state beside the weights
        self.optimizer = self.make_optimizer()
        self.optimizer.register_step_pre_hook(self._before_update)
        self.clip_value = setup.optimizer.options.get("clip_gradient")
        self.scales_loss = setup.skip_nonfinite or setup.tuning == "loss_scaling"
        if self.scales_loss:
            release.require_unscaling(job.device(world), setup.dtype)
        self.reports: dict[str, Any] = {}  # what the library said of the last update
        self._gradients: dict[str, Array] = {}

    def make_optimizer(self) -> Any:
        return optimizers.build(self.setup, self.model)

    def ddp_options(self) -> dict[str, Any]:
        return {"find_unused_parameters": self.setup.leaves_unused, **DDP_TUNINGS.get(self.setup.tuning, {})}

    def _before_update(self, _: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = keywords.get("closure")
        if closure is None:
            self._gradients = self.model.gradients()
            return None

        def observed() -> Any:  # the backward pass has yet to run
            loss = closure()
            self._gradients = self.model.gradients()
            return loss

        return arguments, {**keywords, "closure": observed}

    def _reported(self, name: str) -> float:
        if self.reports.get(name) is None:
            raise Unobservable(f"the library reports no {name} for such an update")
        return float(self.reports[name])

    def loss(self) -> float:
        return self._reported("loss")

    def norm(self) -> float:
        return self._reported("grad_norm")

    def learning_rate(self) -> float:
        return self._reported("learning_rate")

    def weights(self) -> list[dict[str, Array]]:
        return [self.model.weights()]

    def gpus_used(self) -> list[int | None]:
        return [self.model.card()]

    def gradients(self) -> list[dict[str, Array]]:
        return [self._gradients]

    def global_step(self) -> int | None:
        """Return the library's own count of steps, if it keeps one."""
        return None

    def counts(self) -> list[dict[str, int]]:
        counts, steps = optimizers.counts(self.model.tensors(), self.optimizer), self.global_step()
        if steps is not None and not self.setup.skip_nonfinite:  # it counts a step whose update was skipped
            counts["global_step"] = steps
        return [counts]

    def state(self) -> list[dict[str, Array]]:
        return [optimizers.state(self.model, self.optimizer)]

    def set_weights(self, name: str, values: Array) -> None:
        self.model.assign(name, values)

    def set_learning_rate(self, value: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = value * group["lr_mult"]
