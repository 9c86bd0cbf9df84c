"""Data parallelism by `DTensor` alone: replicated weights, a sharded batch, and one device's program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Replicate, Shard

from kvproof.guest import Batch
from kvproof.guest.drivers.torch import parts, tensor_parallel
from kvproof.guest.drivers.torch.checkpoints import Checkpointed
from kvproof.guest.drivers.torch.model import inputs
from kvproof.guest.drivers.torch.pipeline import Stage


class Spmd(Checkpointed):
    def wrap(self) -> Any:
        self._mesh = parts.mesh(self.device.type, self.world.layout)
        for module in self.model.modules():
            tensor_parallel.distribute(module, self._mesh, Replicate())
        return Stage(self.model, range(len(self.model.layers)))

    def backward(self, batches: Sequence[Batch], divisor: float, *, evaluates: bool) -> None:
        self._loss = 0.0
        for batch in batches:
            own = inputs(batch, self.device)["texts"]
            data = {"texts": {name: DTensor.from_local(each, self._mesh, [Shard(0)]) for name, each in own.items()}}
            summed = self.model.share(self.wrapped(self.model.entry(data), **data), data)
            loss = summed.full_tensor() / (divisor * self.world.replicas)
            loss.backward()
            self._loss += loss.item()

    def loss(self) -> float:
        return self._loss
