"""`FullyShardedDataParallel` (FSDP1), which shards each unit's parameters as one flat array."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from kvproof.guest import Layout, Part, Unobservable
from kvproof.guest.drivers.torch import optimizers, parts
from kvproof.guest.drivers.torch.checkpoints import Checkpointed
from kvproof.guest.drivers.torch.model import to_numpy

if TYPE_CHECKING:
    from kvproof.guest.protocol.observations import Held

TUNINGS = (
    *("flat_parameters", "shard_grad_op+loss_scaling", "no_shard", "hybrid", "sync_every_pass+one_group"),
    *("shard_grad_op+sync_every_pass", "hybrid+sync_every_pass"),
)
_STRATEGIES = {"shard_grad_op": "SHARD_GRAD_OP", "no_shard": "NO_SHARD", "hybrid": "HYBRID_SHARD"}


class Flat(Checkpointed):
    def wrap(self) -> Any:
        self._shapes = {name: tuple(each.shape) for name, each in self.model.tensors().items()}
        self._by_name = "flat_parameters" not in self.tunings
        if not self._by_name and any(
            p.role == "frozen" or (p.lr_mult, p.wd_mult) != (1, 1) for p in self.setup.parameters
        ):
            raise Unobservable("without use_orig_params, all the parameters of a unit are trained alike")
        strategy = next((name for tuning, name in _STRATEGIES.items() if tuning in self.tunings), "FULL_SHARD")
        options = {"sharding_strategy": fsdp.ShardingStrategy[strategy], "use_orig_params": self._by_name}
        layout = self.world.layout
        if "hybrid" in self.tunings:
            copies = layout.devices if layout.devices % 2 else 2
            layout = Layout(data=copies, shard=layout.devices // copies)
            options["device_mesh"] = parts.hybrid_mesh(self.device.type, layout)
        units = set(self.own_groups()[::2] if "one_group" not in self.tunings else ())
        policy = fsdp.wrap.CustomPolicy(lambda module: module in units)
        wrapped = fsdp.FullyShardedDataParallel(self.model, auto_wrap_policy=policy, device_id=self.device, **options)
        if self._by_name:
            sizes: list[Any] = [None] * self.world.ranks
            dist.all_gather_object(sizes, {name: each.numel() for name, each in self.model.tensors().items()})
            earlier = [rank for rank in layout.group(self.world.rank, "shard") if rank < self.world.rank]
            self._offsets = {name: sum(sizes[rank][name] for rank in earlier) for name in self._shapes}
            self._whole = {name for name in self._shapes if sizes[self.world.rank][name] == self._size(name)}
        return wrapped

    def _size(self, name: str) -> int:
        return int(torch.Size(self._shapes[name]).numel())

    def make_optimizer(self, **extra: Any) -> Any:
        if self._by_name:
            return super().make_optimizer(**extra)
        optimizer_class, options = optimizers.recipe(self.setup)
        return optimizer_class([{"params": self.wrapped.parameters(), "lr_mult": 1.0}], **options, **extra)

    def make_scaler(self, **options: Any) -> Any:
        return ShardedGradScaler(self.device.type, **options)

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.wrapped.no_sync()  # type: ignore[no-any-return]

    def clip(self, limit: float) -> Any:
        if self.setup.dtype == "float64":
            raise Unobservable("FSDP1 takes its norm in float32")
        return self.wrapped.clip_grad_norm_(limit)

    def held(self, name: str, tensor: Any) -> Held:
        offset = 0 if name in self._whole else self._offsets[name]
        return Part(to_numpy(tensor).ravel(), [offset], self._shapes[name])

    def tensors(self) -> dict[str, Any]:
        return super().tensors() if self._by_name else {}

    def weights(self) -> list[dict[str, Held]]:
        if self._by_name:
            return super().weights()
        with fsdp.FullyShardedDataParallel.summon_full_params(self.wrapped, writeback=False):
            return [dict(self.model.weights())]

    def set_weights(self, name: str, values: Any) -> None:
        with fsdp.FullyShardedDataParallel.summon_full_params(self.wrapped):
            self.model.assign(name, values)
