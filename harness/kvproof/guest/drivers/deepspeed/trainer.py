"""What DeepSpeed's two engines share: setting one up, observing it, and its checkpoints."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from kvproof.guest import Setup, Trainer, Unobservable, World
from kvproof.guest.drivers.deepspeed import config, shares
from kvproof.guest.drivers.deepspeed.library import deepspeed
from kvproof.guest.drivers.torch import optimizers
from kvproof.guest.drivers.torch.model import Model
from kvproof.guest.drivers.torch.network import Network

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held
    from kvproof.guest.recipes import Array

_UNIVERSAL = "universal"


def zero_stage(world: World) -> int:
    """The kvstore's name gives it, as in `zero1-pp2`."""
    return int(world.kvstore[4]) if world.kvstore.startswith("zero") else 0


class EngineTrainer(Trainer):
    """The engine is made when the length of a window is known, and what kind of checkpoint it is to load."""

    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        self.stage = zero_stage(world)
        if setup.skip_nonfinite and setup.dtype == "float32" and not self.stage:
            raise Unobservable("without ZeRO, DeepSpeed looks for an overflow only in 16 bits")
        self.model = Network(setup) if setup.network else Model(setup)
        self.held = self.model.tensors()  # by name, the weights of which this rank has some
        self.engine: Any = None
        self._gradients: dict[str, Held] = {}
        self._rate = 0.0

    def module(self) -> Any:
        """Return what `deepspeed.initialize` is handed as the model."""
        return self.model

    def started(self, micro_batches: int = 0, **options: Any) -> Any:
        """Return the engine. The first call makes it, with these further options in its config."""
        if self.engine is not None:
            return self.engine
        module = self.module()
        own = {id(weight) for weight in self.held.values()}
        groups = optimizers.groups(self.setup, self.model)
        for group in groups:
            group["params"] = [weight for weight in group["params"] if id(weight) in own and weight.requires_grad]
        groups[0]["params"] += [weight for weight in module.parameters() if id(weight) not in own]
        optimizer_class, keywords = optimizers.recipe(self.setup)
        self._optimizer = optimizer_class([group for group in groups if group["params"]], **keywords)
        settings = config.of(self.setup, self.stage, micro_batches or 1 + self.setup.accumulates)
        self.engine = deepspeed.initialize(
            model=module,
            optimizer=self._optimizer,
            lr_scheduler=optimizers.scheduler(self.setup, self._optimizer),
            config={**settings, **options},
        )[0]
        owners = {each.name: each.tied_to or each.name for each in self.setup.parameters}
        self._masters = shares.Masters({owners[name]: each for name, each in self.held.items()}, self.engine.optimizer)
        self._optimizer.register_step_pre_hook(self._note_gradients)
        return self.engine

    def before_window(self) -> None:
        self._gradients = {}
        rates = zip(self.engine.get_lr(), self._optimizer.param_groups)
        self._rate = next(rate / group["lr_mult"] for rate, group in rates)

    def _note_gradients(self, optimizer: Any, *_: Any) -> None:
        """ZeRO steps the optimizer once for each partition."""
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if tensor.grad is not None:
                self._gradients.update(self._masters.within(tensor, tensor.grad))

    def weights(self) -> list[dict[str, Held]]:
        return [{name: shares.weight_held(self.model.tensors()[name]) for name in self.held}]

    def gradients(self) -> list[dict[str, Held]]:
        return [self._gradients]

    def state(self) -> list[dict[str, Held]]:
        return [
            {
                f"{key} of {name}": held
                for tensor, state in self._optimizer.state.items()
                for key, value in state.items()
                if torch.is_tensor(value) and value.shape == tensor.shape
                for name, held in self._masters.within(tensor, value)
            }
        ]

    def counts(self) -> list[dict[str, int]]:
        steps = [state["step"] for state in self._optimizer.state.values() if "step" in state]
        counts = {f"step of the optimizer's tensor {number}": int(step) for number, step in enumerate(steps)}
        return [{**counts, "global_steps - skipped_steps": self.engine.global_steps - self.engine.skipped_steps}]

    def norm(self) -> float | None:
        norm = self.engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    def learning_rate(self) -> float:
        return self._rate

    def set_learning_rate(self, value: float) -> None:
        for group in self.started().optimizer.param_groups:
            group["lr"] = value * group["lr_mult"]

    def set_weights(self, name: str, values: Array) -> None:
        """DeepSpeed has one call for the weight that the model computes with, and another for its master."""
        if hasattr(self.started().optimizer, "fp32_groups"):
            raise Unobservable("without ZeRO, DeepSpeed has no call that assigns a master weight")
        weight = self.model.tensors()[name]
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            self.model.assign(name, values)
        deepspeed.utils.safe_set_full_fp32_param(weight, torch.tensor(values).to(weight.dtype).float())

    def _tag(self) -> str:
        return f"{self.world.kvstore}-{self.world.ranks}"

    def save(self, path: str) -> None:
        self.started().save_checkpoint(path, tag=self._tag())

    def load(self, path: str) -> None:
        """ZeRO loads another layout's checkpoint only in the universal form."""
        with open(os.path.join(path, "latest")) as latest:
            tag = latest.read()
        universal = self.stage > 0 and tag != self._tag()
        if universal:
            if self.world.rank == 0:
                _make_universal(os.path.join(path, tag), os.path.join(path, _UNIVERSAL))
            dist.barrier()
        self.started(checkpoint={"load_universal": universal}).load_checkpoint(path)

    def close(self) -> None:
        if self.engine is not None:
            self.engine.destroy()


def _make_universal(source: str, target: str) -> None:
    from deepspeed.checkpoint import ds_to_universal

    arguments = argparse.Namespace(
        input_folder=source,
        output_folder=target,
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,  # which only Megatron-DeepSpeed writes
    )
    ds_to_universal.main(arguments)
