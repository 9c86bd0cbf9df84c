"""The loop of accelerate's guides: `prepare`, `accumulate`, `backward`, and clipping on a synchronised pass."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import accelerate
import torch
from torch.utils.data import DataLoader

from kvproof.guest import Dataset, Setup, Unobservable, Window, World
from kvproof.guest.drivers.on_torch.scaler import lend_scaler
from kvproof.guest.drivers.on_torch.trainer import DDP_TUNINGS, LibraryTrainer, only_batch, own_batches, sampled
from kvproof.guest.drivers.torch import optimizers

if TYPE_CHECKING:
    from kvproof.guest.workload import Saw

TUNINGS = (*DDP_TUNINGS, "sync_each_batch", "loss_scaling")


def make_accelerator(world: World, **options: Any) -> Any:
    """Return an accelerator that owes nothing to earlier ones in this process, which it would share its state with."""
    accelerate.state.AcceleratorState._reset_state()
    accelerate.state.GradientState._reset_state()
    return accelerate.Accelerator(cpu=not world.gpus, **options)


class AccelerateTrainer(LibraryTrainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        if self.scales_loss and setup.clip_norm is not None and self.clip_value is not None:
            raise Unobservable("each of accelerate's clips unscales the gradients, and the scaler refuses a second")
        self._accelerator: Any = None  # made when the length of a window is known, which its constructor takes

    def loader_options(self) -> dict[str, Any]:
        return {}

    def window_loader(self, windows: list[Window]) -> Any:
        return DataLoader(own_batches(windows, copies=self.world.ranks), collate_fn=only_batch)

    def sample_loader(self, dataset: Dataset) -> Any:
        return sampled(dataset)

    def _prepared(self, accumulation: int = 1) -> Any:
        if self._accelerator is not None:
            if self._accelerator.gradient_accumulation_steps != accumulation:
                self._accelerator.gradient_accumulation_steps = accumulation
            return self._accelerator
        options: dict[str, Any] = {"gradient_accumulation_steps": accumulation}
        if self.setup.tuning == "sync_each_batch":
            plugin = accelerate.utils.GradientAccumulationPlugin(num_steps=accumulation, sync_each_batch=True)
            options = {"gradient_accumulation_plugin": plugin}
        self._accelerator = make_accelerator(
            self.world,
            mixed_precision="fp16" if self.scales_loss else "no",
            kwargs_handlers=[accelerate.DistributedDataParallelKwargs(**self.ddp_options())],
            dataloader_config=accelerate.DataLoaderConfiguration(**self.loader_options()),
            **options,
        )
        if self.scales_loss:
            lend_scaler(self._accelerator)
        self._model, self._optimizer, self._scheduler = self._accelerator.prepare(
            self.model, self.optimizer, optimizers.scheduler(self.setup, self.optimizer)
        )
        return self._accelerator

    def _pass(self, batch: dict[str, Any]) -> Any:
        accelerator = self._accelerator
        with accelerator.accumulate(self._model):
            loss = self._model(batch["targets"], batch["rows"]).mean()
            accelerator.backward(loss)
            if accelerator.sync_gradients and self.setup.clip_norm is not None:
                self.reports["grad_norm"] = accelerator.clip_grad_norm_(self._model.parameters(), self.setup.clip_norm)
            if accelerator.sync_gradients and self.clip_value is not None:
                accelerator.clip_grad_value_(self._model.parameters(), self.clip_value)
            self.reports["learning_rate"] = (
                self._scheduler.get_last_lr()[0] if self._scheduler else self._optimizer.param_groups[0]["lr"]
            )
            self._optimizer.step()
            if self._scheduler:
                self._scheduler.step()
            self._optimizer.zero_grad()
        return loss.detach()

    def _epoch(self, loader: Any, done: Callable[[], None]) -> list[list[int]]:
        served, losses = [], []
        for batch in loader:
            served.append(batch["labels"].tolist())
            losses.append(self._pass(batch))
            if self._accelerator.sync_gradients:
                self.reports["loss"] = self._accelerator.reduce(torch.stack(losses).mean(), "mean")
                losses.clear()
                done()
        return served

    def train(self, windows: list[Window], done: Callable[[], None]) -> None:
        self._epoch(self._prepared(len(windows[0].passes)).prepare(self.window_loader(windows)), done)

    def step_again(self, window: Window) -> None:
        self._optimizer.step()

    def fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None]) -> None:
        loader = self._prepared(dataset.accumulation).prepare(self.sample_loader(dataset))
        for epoch in range(dataset.epochs):
            for samples in self._epoch(loader, done):
                saw(epoch, 0, samples)

    def _epochs(self, dataset: Dataset, saw: Saw, loader: Any, done: Callable[[], None], behind: int = 0) -> None:
        first, updates = divmod(behind, -(-len(loader) // dataset.accumulation))
        if updates and dataset.shuffle and not self._accelerator.use_seedable_sampler:
            raise Unobservable("only accelerate's seedable sampler can repeat an order that has been drawn")
        for epoch in range(first, dataset.epochs):
            loader.set_epoch(epoch)
            skipped = updates * dataset.accumulation if epoch == first else 0
            rest = self._accelerator.skip_first_batches(loader, skipped) if skipped else loader
            for samples in self._epoch(rest, done):
                saw(epoch, 0, samples)

    def fit_and_save(self, dataset: Dataset, saw: Saw, after: int, path: str) -> None:
        updates = itertools.count(1)

        def done() -> None:
            if next(updates) == after:
                self.save(os.path.join(path, str(after)))  # as in accelerate's examples, the name holds the position

        self._epochs(dataset, saw, self._prepared(dataset.accumulation).prepare(self.sample_loader(dataset)), done)

    def fit_from(self, dataset: Dataset, saw: Saw, path: str) -> None:
        loader = self._prepared(dataset.accumulation).prepare(self.sample_loader(dataset))
        (name,) = os.listdir(path)
        self.load(os.path.join(path, name))
        self._epochs(dataset, saw, loader, lambda: None, behind=int(name))

    def evaluate(self, dataset: Dataset) -> float:
        accelerator = self._prepared()
        with torch.no_grad():
            gathered = [
                accelerator.gather_for_metrics(self._model(batch["targets"], batch["rows"]))
                for batch in accelerator.prepare(self.sample_loader(dataset))
            ]
        return float(torch.cat(gathered).mean())

    def save(self, path: str) -> None:
        self._prepared().save_state(path)
        self._accelerator.wait_for_everyone()

    def load(self, path: str) -> None:
        self._prepared().load_state(path)
