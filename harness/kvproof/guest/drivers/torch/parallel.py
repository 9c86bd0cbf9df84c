"""A trainer for any product of the axes: it splits the layers, cuts the stages, and wraps each for the replicas."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.tensor.parallel import loss_parallel

from kvproof.guest import Batch, Layout, Unobservable
from kvproof.guest.drivers.torch import expert_parallel, parts, release, tensor_parallel
from kvproof.guest.drivers.torch.checkpoints import Checkpointed
from kvproof.guest.drivers.torch.model import inputs
from kvproof.guest.drivers.torch.pipeline import Pipeline, Stage


class Parallel(Checkpointed):
    sequence = False  # the tensor axis splits the positions too, outside the MLPs
    parallel_losses: Sequence[str] = ("cross_entropy", "log_softmax")  # those that go under `loss_parallel`
    _loss: float | None = None

    def wrap(self) -> Any:
        layout, model, network = self.world.layout, self.model, self.setup.network
        self._mesh = parts.mesh(self.device.type, layout)
        self._pipeline = Pipeline(layout, self.world.rank, self.tunings, len(model.layers))
        self._names = [each.weights for each in network.layers] if network else [[name] for name in model.places]
        numbers = [number for own in self._pipeline.own.values() for number in own]
        model.places = {name: model.places[name] for number in numbers for name in self._names[number]}
        softmax = network is not None and network.loss in self.parallel_losses
        self._parallel_loss = softmax and layout.tensor > 1 and layout.pipeline == 1
        if layout.tensor > 1:
            options = {"sequence": self.sequence, "keeps_logits": self._parallel_loss}
            tensor_parallel.split(model, self.setup, numbers, self._mesh["tensor"], self.tunings, **options)
        self._experts = [n for n in numbers if network and network.layers[n].form == "experts" and layout.expert > 1]
        for number in self._experts:
            self._spread(number)
        self._stages = [self._replicated(own) for own in self._pipeline.own.values()]
        if layout.pipeline > 1:
            scales = "scale_grads" in self.tunings or not self.setup.accumulates  # by default it scales at each call
            group = self._mesh["pipeline"].get_group()
            self._pipeline.start(self._stages, group, self.device, pieces=2 * layout.pipeline, scales=scales)
        return Stage(model, numbers) if layout.pipeline > 1 else self._stages[0]

    def _spread(self, number: int) -> None:
        layout, (name,) = self.world.layout, self._names[number]
        self.model.layers[number] = spread = expert_parallel.SpreadExperts(
            self.model.tensors()[name],
            self._mesh["expert"],
            by_nn="nn_collectives" in self.tunings,
            divisor=layout.expert if layout.shard == 1 else 1,
        )
        self.model.places[name] = (spread, "weight")
        if layout.shard > 1:
            fsdp.fully_shard(spread, mesh=self._mesh["shard"])
            spread.set_gradient_divide_factor(layout.replicas)
            spread.set_force_sum_reduction_for_comms(True)

    def _ties(self) -> list[tuple[str, str]]:
        return [(each.tied_to, each.name) for each in self.setup.parameters if each.tied_to]

    def _replicated(self, numbers: Sequence[int]) -> Any:
        layout, stage = self.world.layout, Stage(self.model, numbers)
        own = {name for number in numbers for name in self._names[number]}
        if layout.replicas == 1:
            return stage
        if any(len(own.intersection(tie)) == 1 and self.model.places.keys() >= set(tie) for tie in self._ties()):
            raise Unobservable("two stages that are wrapped apart cannot share a parameter")
        if layout.data > 1:
            trains = any(each.requires_grad for each in stage.parameters())
            group = self._mesh["data"].get_group()
            options = {"process_group": group, "find_unused_parameters": "find_unused" in self.tunings}
            return torch.nn.parallel.DistributedDataParallel(stage, **options) if trains else stage
        release.require_fsdp2(self.device)
        mesh = self._mesh["shard"] if layout.expert == 1 else parts.mesh(self.device.type, Layout(shard=layout.devices))
        options = {"mesh": mesh, **({"reshard_after_forward": False} if "keep_after_forward" in self.tunings else {})}
        if "wide_reduction" in self.tunings:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float64)
        tied = {name for tie in self._ties() for name in tie}
        apart = [n for n in numbers if n not in self._experts and tied.isdisjoint(self._names[n])]
        for number in apart[::2] if "one_group" not in self.tunings else ():  # the stage's group takes the others
            fsdp.fully_shard(self.model.layers[number], **options)
        spread = {self.model.layers[number].weight for number in self._experts if layout.shard == 1}
        return fsdp.fully_shard(stage, **options, **({"ignored_params": spread} if spread else {}))

    def _share(self, divisor: float, outputs: Any, batch: Mapping[str, Any]) -> Any:
        return self.model.share(outputs, batch) / divisor

    def _pass(self, batch: Batch, divisor: float, *, learns: bool) -> float | None:
        data, share = inputs(batch, self.device), functools.partial(self._share, divisor)
        x = self.model.entry(data)
        if self.world.layout.pipeline > 1:
            return self._pipeline.run(x, data, share, learns=learns)
        with loss_parallel() if self._parallel_loss else contextlib.nullcontext():
            loss = parts.whole(share(self.wrapped(x, **data), data))
            if learns:
                self.scaler.scale(loss).backward()
        return float(loss.detach())

    def backward(self, batches: Sequence[Batch], divisor: float, *, evaluates: bool) -> None:
        losses = []
        for number, batch in enumerate(batches, 1):
            if isinstance(self.wrapped, fsdp.FSDPModule):
                self.wrapped.set_requires_gradient_sync(number == len(batches) or "sync_every_pass" in self.tunings)
            losses.append(self._pass(batch, divisor, learns=True))
            if evaluates:
                with self.evaluating():
                    self._pass(batch, divisor, learns=False)
        known = self.world.replicas == 1 and None not in losses
        self._loss = sum(loss or 0 for loss in losses) if known else None
        for tie in self._ties():
            self._sum_over_stages(*tie)

    def _place_of(self, name: str) -> int:
        return self._pipeline.place_of(next(n for n, names in enumerate(self._names) if name in names))

    def _sum_over_stages(self, owner: str, name: str) -> None:
        """torch leaves a weight that two ranks' stages share to the user."""
        if self._place_of(owner) == self._place_of(name):
            return
        if len(self._ties()) > 1:
            raise Unobservable("the driver sums only one tied weight over stages")
        for own, other in ((owner, name), (name, owner)):
            weight = self.model.tensors().get(own)
            if weight is not None and weight.grad is not None:
                peer = self.world.layout.group(self.world.rank, "pipeline")[self._place_of(other)]
                if parts.mesh_of(weight) is not None:
                    weight.grad = weight.grad.redistribute(placements=weight.placements)
                mine = parts.local(weight.grad).detach()
                sent, theirs = mine.clone().contiguous(), torch.empty_like(mine).contiguous()
                calls = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, theirs, peer)]
                for request in dist.batch_isend_irecv(calls):
                    request.wait()
                mine += theirs

    def clip(self, limit: float) -> Any:
        """torch takes a norm on one mesh. The norms of several meshes and stages are for the user to join."""
        layout, tensors = self.world.layout, self.model.tensors()
        if layout.pipeline == layout.expert == 1:
            return super().clip(limit)
        copies = {name for owner, name in self._ties() if owner not in tensors}
        counted = {
            id(each): each.grad for name, each in tensors.items() if name not in copies and each.grad is not None
        }
        square = torch.zeros((), dtype=getattr(torch, self.setup.dtype), device=self.device)
        for mesh in dict.fromkeys(map(parts.mesh_of, counted.values())):
            on_mesh = [each for each in counted.values() if parts.mesh_of(each) == mesh]
            square = square + parts.whole(torch.nn.utils.get_total_norm(on_mesh)) ** 2
        if layout.pipeline > 1:
            dist.all_reduce(square, group=self._mesh["pipeline"].get_group())
        for weight in self.wrapped.parameters():
            torch.nn.utils.clip_grads_with_norm_(weight, limit, square.sqrt())
        return square.sqrt()

    def saved_module(self) -> Any:
        trained = {self._place_of(each.name) for each in self.setup.parameters if each.role == "dense"}
        if len(trained) < self.world.layout.pipeline:
            raise Unobservable("torch saves no rank whose stages have nothing to train")
        return super().saved_module()

    def loss(self) -> float | None:
        return self._loss


class SequenceParallel(Parallel):
    sequence = True
    parallel_losses = ("cross_entropy",)
