"""Both models as a `PipelineModule`, trained by `train_batch`.

A network passes its activations on. The separate parameters pass on each sample's loss so far, with the number of the
micro-batch, by which a stage finds its targets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from kvproof.guest import Setup, Window, World
from kvproof.guest.drivers.deepspeed import config
from kvproof.guest.drivers.deepspeed.library import deepspeed
from kvproof.guest.drivers.deepspeed.trainer import EngineTrainer
from kvproof.guest.drivers.torch import network
from kvproof.guest.drivers.torch.model import inputs

PIECES = 2  # micro-batches to a batch, so that the stages overlap in every scenario
_groups: dict[tuple[int, ...], Any] = {}


class Link(nn.Module):
    """A layer, and the function of it and its inputs that gives its outputs."""

    def __init__(self, layer: Any, run: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.layer, self._run = layer, run

    def forward(self, given: Any) -> Any:
        return self._run(self, given)


class Spare(nn.Module):
    """A weight of zero with a gradient of zero, for a stage that would have nothing to give its optimizer."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, dtype=dtype))

    def forward(self, given: Any) -> Any:
        first, *rest = given if isinstance(given, tuple) else (given,)
        first = first + (self.weight * 0).nan_to_num()
        return (first, *rest) if rest else first


def _unchanged(given: Any) -> Any:
    return given


def _called(link: Link, x: Any) -> Any:
    return link.layer(x)


def _as_head(link: Link, x: Any) -> Any:
    return functional.linear(x, link.layer.weight)


def _kept_group(ranks: Iterable[int]) -> Any:
    """Each `PipelineModule` asks for a dozen groups, and frees none. A world builds a hundred such modules."""
    members = tuple(ranks)
    if members not in _groups:
        _groups[members] = dist.new_group(members)
    return _groups[members]


class PipelineTrainer(EngineTrainer):
    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        self._pieces: list[dict[str, Any]] = []  # the window's micro-batches
        self._share = 1.0  # of the window's terms, for each micro-batch of each replica
        self._samples = 0  # in a micro-batch
        self._loss = 0.0

    def started(self, micro_batches: int = 0, **options: Any) -> Any:
        with mock.patch.object(deepspeed.comm, "new_group", _kept_group):
            return super().started(micro_batches, **options)

    def _add_loss(self, name: str, link: Link, given: Any) -> Any:
        losses, number = given
        targets = self._pieces[int(number)].get(name)
        if targets is None:  # the engine runs a backward pass on each stage, whatever that has used
            return losses.clone().requires_grad_(), number
        return losses + link.layer(targets, None), number

    def _mean_loss(self, outputs: Any, number: Any) -> Any:
        if self.setup.network is None:
            return outputs[0].sum() / self._share
        return network.loss(self.setup.network.loss, outputs, self._pieces[int(number)]) / self._share

    def _specs(self) -> list[tuple[list[str], Any]]:
        """Return each layer's weights by name, and its spec. A second use of a weight runs the module of the first."""
        setup, ties = self.setup, {each.name: each.tied_to for each in self.setup.parameters}
        names = [list(each.weights) for each in setup.network.layers] if setup.network else [[each] for each in ties]
        layers = {own[0]: layer for own, layer in zip(names, self.model.layers)}
        found = []
        for own in names:
            name, owner = own[0], ties[own[0]]
            run = (_as_head if owner else _called) if setup.network else functools.partial(self._add_loss, name)
            if owner or name in ties.values():
                key, again = owner or name, run if owner else None
                spec = deepspeed.pipe.TiedLayerSpec(
                    key.replace(".", "_"), Link, layers[key], run, forward_fn=again, tied_weight_attr="layer.weight"
                )
            else:
                spec = deepspeed.pipe.LayerSpec(Link, layers[name], run)
            found.append((own, spec))
        return found

    def module(self) -> Any:
        """Fill the stages up to one length, so that DeepSpeed's uniform partition puts each layer where it is meant."""
        specs, count, tensors = self._specs(), self.world.layout.pipeline, self.model.tensors()
        stages = [specs[len(specs) * stage // count : len(specs) * (stage + 1) // count] for stage in range(count)]
        layers: list[Any] = []
        for stage in stages:
            trains = any(tensors[name].requires_grad for names, _ in stage for name in names)
            layers.append(_unchanged if trains else Spare(getattr(torch, self.setup.dtype)))
            layers += [spec for _, spec in stage] + [_unchanged] * (max(map(len, stages)) - len(stage))
        module = deepspeed.PipelineModule(
            layers,
            num_stages=count,
            loss_fn=self._mean_loss,
            partition_method="uniform",
            dynamic_shape="dynamic_shape" in config.tunings(self.setup),
        )
        self.held = {name: tensors[name] for names, _ in stages[module.stage_id] for name in names}
        return module

    def _first_inputs(self, number: int) -> Any:
        if self.setup.network:
            return self._pieces[number]["tokens"]
        return torch.zeros(self._samples, dtype=getattr(torch, self.setup.dtype)), torch.tensor([number])

    def step(self, window: Window) -> None:
        batches = [inputs(batch)["texts" if self.setup.network else "targets"] for (batch,) in window.passes]
        self._pieces = [
            {name: values.chunk(PIECES)[piece] for name, values in batch.items()}
            for batch in batches
            for piece in range(PIECES)
        ]
        count, samples = len(self._pieces), len(window.passes[0][0].samples) // PIECES
        engine = self.started(count)
        if count != engine.gradient_accumulation_steps():
            engine.set_train_batch_size(count * self.world.replicas)
        if samples != self._samples:
            engine.reset_activation_shape()
        self._samples, self._share = samples, window.terms / (count * self.world.replicas)
        self.before_window()
        self._loss = float(engine.train_batch((self._first_inputs(n), torch.tensor([n])) for n in range(count)))

    def loss(self) -> float:
        return self._loss
