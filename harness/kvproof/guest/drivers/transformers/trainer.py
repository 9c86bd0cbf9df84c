"""A scenario's model as a custom module under `Trainer`.

Each `train()` of a Trainer counts from zero, so a run goes on in a new one that is given the same optimizer.
"""

from __future__ import annotations

import glob
import inspect
import itertools
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from kvproof.guest import Dataset, Setup, Unobservable, Window, World
from kvproof.guest.drivers.on_torch.scaler import lend_scaler
from kvproof.guest.drivers.on_torch.trainer import DDP_TUNINGS, LibraryTrainer, only_batch, own_batches, tensors
from kvproof.guest.drivers.torch import optimizers
from kvproof.guest.drivers.transformers.arguments import OPTIONS, make_trainer

if TYPE_CHECKING:
    from kvproof.guest.workload import Saw

_TUNINGS: dict[str, dict[str, Any]] = {
    "small_buckets": {"ddp_bucket_cap_mb": DDP_TUNINGS["small_buckets"]["bucket_cap_mb"]},
    "sync_each_batch": {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}},
    "loss_scaling": {},
    "loss_kwargs": {},
    "local_counts": {"average_tokens_across_devices": False},
    **({"loss_function": {}} if "compute_loss_func" in inspect.signature(Trainer).parameters else {}),
}
TUNINGS = tuple(name for name, options in _TUNINGS.items() if OPTIONS.issuperset(options))
# The optimizers that Trainer builds itself, and its names for their options. Its AdamW has no decay by default.
_OPTIMIZERS = {"sgd": "sgd", "adam": "adamw_torch"}
_OPTIMIZER_OPTIONS = {
    "learning_rate": "learning_rate",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "epsilon": "adam_epsilon",
}


class _MeanLoss(torch.nn.Module):
    """A model that returns its batch's mean loss, and leaves all scaling to Trainer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.served: list[list[int]] = []

    def _losses(self, targets: Any, rows: Any, labels: Any) -> Any:
        self.served.append(labels.tolist())
        return self.model(targets, rows)

    def forward(self, targets: Any, rows: Any, labels: Any) -> dict[str, Any]:
        return {"loss": self._losses(targets, rows, labels).mean()}


class _CountedLoss(_MeanLoss):
    """A model that divides by the number of labels in the window, where Trainer counts them."""

    def forward(self, targets: Any, rows: Any, labels: Any, **loss_kwargs: Any) -> dict[str, Any]:
        return {"loss": _loss_function({"losses": self._losses(targets, rows, labels)}, labels, **loss_kwargs)}


class _Losses(_MeanLoss):
    """A model that leaves the reduction to `compute_loss_func`. Trainer keeps the labels for that function."""

    def forward(self, targets: Any, rows: Any, labels: Any = None) -> dict[str, Any]:
        return {"losses": self.model(targets, rows)}


def _loss_function(outputs: dict[str, Any], labels: Any, num_items_in_batch: Any = None) -> Any:
    return outputs["losses"].sum() / (len(labels) if num_items_in_batch is None else num_items_in_batch)


_MODULES = {"loss_kwargs": _CountedLoss, "local_counts": _CountedLoss, "loss_function": _Losses}


def _is_even(window: Window, ranks: int) -> bool:
    return all(len(batch.samples) * len(window.passes) * ranks == window.samples for (batch,) in window.passes)


def _updates_in(checkpoint: str) -> int:
    return int(TrainerState.load_from_json(os.path.join(checkpoint, "trainer_state.json")).global_step)


class _Watcher(TrainerCallback):
    def __init__(self, logged: Callable[[dict[str, float]], None], ended: Callable[[], bool]) -> None:
        self._logged, self._ended = logged, ended

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # the summary at the end has other names
            self._logged(logs)

    def on_epoch_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        control.should_training_stop |= self._ended()


class TransformersTrainer(LibraryTrainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        self._module = _MODULES.get(setup.tuning, _MeanLoss)(self.model)
        schedule = setup.optimizer.schedule
        self._linear = schedule is not None and schedule.form == "linear"  # Trainer builds that one itself
        self._scheduler = None if self._linear else optimizers.scheduler(setup, self.optimizer)
        self._trainer: Any = None  # the last one that trained
        self._earlier = 0  # steps before that one's first
        self._checkpoint: str | None = None  # Trainer reads one as `train` starts

    def make_optimizer(self) -> Any:
        """Have Trainer build the optimizer wherever its arguments can describe it."""
        name, given = self.setup.optimizer.name, self.setup.optimizer.options
        multiplied = any((each.lr_mult, each.wd_mult) != (1, 1) for each in self.setup.parameters)
        if name not in _OPTIMIZERS or multiplied or not set(given) <= set(_OPTIMIZER_OPTIONS):
            return super().make_optimizer()
        options = {"optim": _OPTIMIZERS[name], **{_OPTIMIZER_OPTIONS[key]: value for key, value in given.items()}}
        return make_trainer(self.world, options, shuffle=True, model=self.model).create_optimizer()

    def _build(self, options: dict[str, Any], *, shuffle: bool = False, **parts: Any) -> Any:
        setup, schedule = self.setup, self.setup.optimizer.schedule
        options = {
            "lr_scheduler_type": "linear" if self._linear else "constant",
            "max_steps": schedule.length if schedule and self._linear else -1,
            "max_grad_norm": setup.clip_norm or 0.0,
            "fp16": self.scales_loss,
            "ddp_find_unused_parameters": setup.leaves_unused,
            "logging_steps": 1,
            "remove_unused_columns": False,
            **deepcopy(_TUNINGS.get(setup.tuning, {})),  # TrainingArguments changes what it is given
            **options,
        }
        parts.update(model=self._module, optimizers=(self.optimizer, self._scheduler))
        if setup.tuning == "loss_function":
            parts["compute_loss_func"] = _loss_function
        trainer = make_trainer(self.world, options, shuffle=shuffle, **parts)
        if self.scales_loss:
            lend_scaler(trainer.accelerator)
        return trainer

    def _run(self, trainer: Any, done: Callable[[], None], ended: Callable[[], bool]) -> None:
        def logged(logs: dict[str, float]) -> None:
            self.reports = logs
            done()

        checkpoint, self._checkpoint = self._checkpoint, None
        self._earlier = self._trainer.state.global_step if self._trainer else 0
        self._trainer = trainer
        self._module.served.clear()
        trainer.add_callback(_Watcher(logged, ended))
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.state.global_step += self._earlier  # so that a checkpoint holds the whole run's count
        self._scheduler = trainer.lr_scheduler

    def _updates_behind(self) -> int:
        return 0 if self._checkpoint is None else _updates_in(self._checkpoint)

    def train(self, windows: list[Window], done: Callable[[], None]) -> None:
        if self.setup.tuning in _MODULES and not all(_is_even(window, self.world.ranks) for window in windows):
            raise Unobservable("with a counted loss, uneven batches do not weigh alike as the driver declares")
        updates = self._updates_behind()
        # On resuming, Trainer passes over the batches that lie behind. Should it train on one, that shows.
        passes, first = len(windows[0].passes), windows[0].passes[0][0]
        behind = replace(first, targets={name: -values for name, values in first.targets.items()})
        batches = [behind] * (updates * passes * self.world.ranks) + own_batches(windows, copies=self.world.ranks)
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": passes}
        if not self._linear:  # here the run's length is given in updates, and in `fit` in epochs
            options["max_steps"] = updates + len(windows)
        self._run(self._build(options, train_dataset=batches, data_collator=only_batch), done, lambda: True)

    def fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None]) -> None:
        if self._updates_behind():
            raise Unobservable("Trainer resumes only on the dataset that it was stopped on")
        self._fit(dataset, saw, done)

    def fit_and_save(self, dataset: Dataset, saw: Saw, after: int, path: str) -> None:
        self._fit(dataset, saw, lambda: None, output_dir=path, save_strategy="steps", save_steps=after)

    def fit_from(self, dataset: Dataset, saw: Saw, path: str) -> None:
        self._checkpoint = min(glob.glob(os.path.join(glob.escape(path), "checkpoint-*")), key=_updates_in)
        self._fit(dataset, saw, lambda: None)

    def _fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None], **saving: Any) -> None:
        options = {
            **saving,
            "per_device_train_batch_size": dataset.batch_size,
            "gradient_accumulation_steps": dataset.accumulation,
            "num_train_epochs": dataset.epochs,
            "dataloader_drop_last": dataset.drop_last,
        }
        trainer = self._build(
            options,
            shuffle=dataset.shuffle,
            train_dataset=range(dataset.samples),
            data_collator=lambda samples: tensors(dataset.batch(samples)),
        )
        epochs = itertools.count()

        def ended() -> bool:
            epoch = next(epochs)
            for samples in self._module.served:
                saw(epoch, 0, samples)
            self._module.served.clear()
            return self._linear and epoch + 1 == dataset.epochs  # `max_steps` overrides the number of epochs

        self._run(trainer, done, ended)

    def evaluate(self, dataset: Dataset) -> float:
        if self._checkpoint is not None:
            raise Unobservable("Trainer reads a checkpoint only to train on")
        trainer = self._build(
            {"per_device_eval_batch_size": dataset.batch_size},
            data_collator=lambda samples: tensors(dataset.batch(samples)),
        )
        return float(trainer.evaluate(range(dataset.samples))["eval_loss"])

    def global_step(self) -> int:
        return self._earlier + int(self._trainer.state.global_step)

    def save(self, path: str) -> None:
        trainer = self._trainer
        if trainer is None:
            trainer = self._build({"per_device_train_batch_size": 1})
            trainer.state.train_batch_size = trainer.state.logging_steps = 1  # `train` would have set all this up
            trainer.create_scheduler(trainer.args.max_steps)
        trainer.args.output_dir = path
        trainer._save_checkpoint(trainer.model_wrapped, None)  # what `save_strategy` calls; nothing public does it all
        trainer.accelerator.wait_for_everyone()

    def load(self, path: str) -> None:
        self._checkpoint = get_last_checkpoint(path)
