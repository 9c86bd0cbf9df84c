"""Spreads a layer's experts over a mesh. Tokens travel to them and back by `all_to_all_single`, with autograd."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from torch.distributed.nn import functional
from torch.distributed.tensor import Shard

from kvproof.guest.drivers.torch import tensor_parallel

TUNINGS = ("nn_collectives",)


class SpreadExperts(torch.nn.Module):
    def __init__(self, weight: Any, mesh: Any, *, by_nn: bool, divisor: int) -> None:
        super().__init__()
        self.weight = weight
        tensor_parallel.distribute(self, mesh, Shard(0))
        self._group, self._by_nn, self._divisor = mesh.get_group(), by_nn, divisor

    def _exchange(self, rows: Any, incoming: list[int], outgoing: list[int]) -> Any:
        if self._by_nn:
            room = rows.new_empty(sum(incoming), rows.shape[1])
            return functional.all_to_all_single(room, rows, incoming, outgoing, self._group)
        return _functional_collectives.all_to_all_single_autograd(rows, incoming, outgoing, self._group)

    def forward(self, x: Any, routes: Any) -> Any:
        ranks, own = self._group.size(), self.weight.to_local()
        if own.requires_grad and self._divisor > 1:  # it gets the sum over the ranks' tokens, where others get the mean
            own.register_hook(lambda gradient: gradient / self._divisor)
        to_a_rank, order = -(-len(self.weight) // ranks), routes.flatten().argsort(stable=True)
        sent = routes.flatten().bincount(minlength=to_a_rank * ranks)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        outgoing, incoming = (counts.view(ranks, -1).sum(1).tolist() for counts in (sent, received))
        rows = self._exchange(x.flatten(0, 1)[order], incoming, outgoing)
        chosen = torch.arange(to_a_rank, device=x.device).repeat(ranks).repeat_interleave(received)
        rows = self._exchange((own[chosen] @ rows.unsqueeze(-1)).squeeze(-1), outgoing, incoming)
        return x + rows[order.argsort()].view_as(x)
