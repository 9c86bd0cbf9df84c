"""How every `Trainer` here is set up: quiet, offline, and serving its samples in order unless it is to shuffle."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import transformers
from accelerate.state import GradientState
from torch.utils.data import SequentialSampler

from kvproof.guest import World

_ORDER_OPTION = "train_sampling_strategy"
OPTIONS = frozenset(field.name for field in dataclasses.fields(transformers.TrainingArguments))


def make_arguments(kind: Any, world: World, **options: Any) -> Any:
    """Return an instance of `TrainingArguments`, or of the subclass `kind`, with these options."""
    # Some releases hand their precision to accelerate through the environment, and leave it there.
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    GradientState._reset_state()
    return kind(
        use_cpu=not world.gpus,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=bool(world.gpus),
        **{"output_dir": world.folder, "save_strategy": "no", **options},
    )


def make_trainer(world: World, options: dict[str, Any], *, shuffle: bool, **parts: Any) -> Any:
    """Return a `Trainer` of these parts, whose `TrainingArguments` have these options."""
    if not shuffle and _ORDER_OPTION in OPTIONS:
        options = {**options, _ORDER_OPTION: "sequential"}
    trainer = transformers.Trainer(args=make_arguments(transformers.TrainingArguments, world, **options), **parts)
    if not shuffle and _ORDER_OPTION not in OPTIONS:
        trainer._get_train_sampler = lambda *_: SequentialSampler(trainer.train_dataset)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
