"""The loop of DeepSpeed's guide, under any ZeRO stage: `engine(...)`, `backward` and `step` for each micro-batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kvproof.guest import Dataset, Setup, Unobservable, Window, World
from kvproof.guest.drivers.deepspeed import config
from kvproof.guest.drivers.deepspeed.library import deepspeed
from kvproof.guest.drivers.deepspeed.trainer import EngineTrainer
from kvproof.guest.drivers.torch.model import inputs

if TYPE_CHECKING:
    from kvproof.guest.workload import Saw

_MOST_PARTITIONS = 500


class Leaf(torch.nn.Module):
    """ZeRO 3 reduces a leaf module's gradients when that of its input is ready, so it needs such an input."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, start: Any, given: dict[str, Any]) -> Any:
        return self.model(**given) + start


class AroundLeaf(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.leaf = Leaf(model)
        deepspeed.utils.set_z3_leaf_modules(self, [Leaf])

    def forward(self, **given: Any) -> Any:
        return self.leaf(torch.zeros((), requires_grad=True), given).clone()


class ZeroTrainer(EngineTrainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        if self.stage == 3 and len(setup.parameters) * world.ranks > _MOST_PARTITIONS:
            raise Unobservable("ZeRO 3's collectives for so many weights can outlast the deadline on a busy machine")
        self._marks_boundaries = False  # once the engine has been told where a window ends, it counts no more

    def module(self) -> Any:
        """Where ranks may take different branches, ZeRO 3's guide asks for a leaf module around them."""
        may_branch = self.stage == 3 and self.world.ranks > 1 and self.setup.leaves_unused
        return AroundLeaf(self.model) if may_branch else self.model

    def step(self, window: Window) -> None:
        passes, replicas = len(window.passes), self.world.replicas
        engine, tunings = self.started(passes), config.tunings(self.setup)
        if passes != engine.gradient_accumulation_steps():
            if "set_train_batch_size" in tunings:
                engine.set_train_batch_size(passes * replicas)
            else:
                self._marks_boundaries = True
        self.before_window()
        for number, (batch,) in enumerate(window.passes, 1):
            if self._marks_boundaries:
                engine.set_gradient_accumulation_boundary(number == passes)
            # The engine takes the mean over replicas and micro-batches, so this gives each sample the same weight.
            share = window.terms / (replicas * engine.gradient_accumulation_steps())
            engine.backward(engine(**inputs(batch)).sum() / share)
            if window.evaluates:
                engine.eval()
                with torch.no_grad():
                    engine(**inputs(batch))
                engine.train()
            engine.step()

    def step_again(self, window: Window) -> None:
        self.engine.step()

    def fit(self, dataset: Dataset, saw: Saw, done: Callable[[], None]) -> None:
        """The engine's loader shuffles for training, and keeps the order on its other routes."""
        loader = self.started(dataset.accumulation, dataloader_drop_last=dataset.drop_last).deepspeed_io(
            torch.utils.data.TensorDataset(torch.arange(dataset.samples)),
            batch_size=dataset.batch_size,
            route="train" if dataset.shuffle else "eval",
            pin_memory=False,
            num_local_io_workers=0,
        )
        for epoch in range(dataset.epochs):
            batches = [samples.tolist() for (samples,) in loader]
            for first in range(0, len(batches), dataset.accumulation):
                own = batches[first : first + dataset.accumulation]
                for samples in own:
                    saw(epoch, 0, samples)
                self.step(Window([[dataset.batch(each)] for each in own], sum(map(len, own)) * self.world.replicas))
                done()
