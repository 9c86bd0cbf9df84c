"""`fully_shard` (FSDP2), with distributed checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict

from kvproof.guest import Layout
from kvproof.guest.drivers.torch import parts, release
from kvproof.guest.drivers.torch.checkpoints import Checkpointed
from kvproof.guest.drivers.torch.model import Model, Weights

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held

TUNINGS = (  # FSDP2 is slow on the CPU, so options that act in different places go together
    "sync_every_pass+zero_in_place",
    "one_group+foreach+loss_scaling",
    "group_per_layer+keep_after_forward",
    "keep_between_passes+sum_reduction",
    "wide_reduction",
    "reshard_to_pairs",
    "hybrid",
    "hybrid+scatter_every_pass",
)


class Sharded(Checkpointed):
    def _groups(self) -> list[Any]:
        free = [] if self.setup.leaves_unused or "one_group" in self.tunings else self.own_groups()
        return free if "group_per_layer" in self.tunings else free[:4:2]  # the root's group takes the others

    def _mesh(self) -> Any:
        """The tuning `hybrid` has two replicas, or one on each rank."""
        ranks = self.world.ranks
        if "hybrid" not in self.tunings:
            return parts.mesh(self.device.type, self.world.layout)
        copies = ranks if ranks % 2 else 2
        return parts.hybrid_mesh(self.device.type, Layout(data=copies, shard=ranks // copies))

    def make_model(self) -> Weights:
        if self.setup.multi_precision:
            return Model(dataclasses.replace(self.setup, dtype="float32"))
        return super().make_model()

    def _precision(self) -> Any:
        if self.setup.multi_precision:
            return fsdp.MixedPrecisionPolicy(getattr(torch, self.setup.dtype), reduce_dtype=torch.float32)
        return fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float64)

    def wrap(self) -> Any:
        release.require_fsdp2(self.device)
        start = {name: each.clone() for name, each in self.model.state_dict().items()} if self.world.rank == 0 else {}
        options = {"mesh": self._mesh()}
        if self.setup.multi_precision or "wide_reduction" in self.tunings:
            options["mp_policy"] = self._precision()
        if "keep_after_forward" in self.tunings:
            options["reshard_after_forward"] = False
        if "reshard_to_pairs" in self.tunings and self.world.ranks > 2 and self.world.ranks % 2 == 0:
            options["reshard_after_forward"] = 2
        for module in (*self._groups(), self.model):
            fsdp.fully_shard(module, **options)
            if "sum_reduction" in self.tunings:
                release.method(module, "set_force_sum_reduction_for_comms")(True)
        if self.setup.leaves_unused:
            release.method(self.model, "set_reduce_scatter_unused_params")(True)
        from_first = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state_dict.set_model_state_dict(self.model, start, options=from_first)
        return self.model

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        scatters = "scatter_every_pass" in self.tunings  # only the sum over the replicas is put off
        synchronise = self.model.set_requires_all_reduce if scatters else self.model.set_requires_gradient_sync
        synchronise(False)
        self.model.set_reshard_after_backward("keep_between_passes" not in self.tunings)
        yield
        synchronise(True)
        self.model.set_reshard_after_backward(True)

    def held(self, name: str, tensor: Any) -> Held:
        if self.setup.multi_precision and tensor is self.tensors()[name]:  # between passes only master weights exist
            tensor = tensor.detach().to(getattr(torch, self.setup.dtype))
        return super().held(name, tensor)
