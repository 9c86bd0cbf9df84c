"""Attention whose heads are split by hand, with a fused projection, over pairs of ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
width = min(2, world)
inner = [dist.new_group(range(first, first + width)) for first in range(0, world, width)][rank // width]
outer = [dist.new_group(range(first, world, width)) for first in range(width)][rank % width]


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone(), group=inner)
        return gradient


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        dist.all_reduce(rows := rows.clone(), group=inner)
        return rows

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def cut(*shape, dim):
    return (0.3 * torch.randn(shape)).chunk(width, dim)[rank % width].clone()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.fused = nn.Parameter(cut(3, 16, 8, dim=1).flatten(0, 1))
        self.out, self.shift = nn.Parameter(cut(8, 16, dim=1)), nn.Parameter(torch.randn(8))

    def forward(self, tokens):
        rows = self.embed(tokens)
        parts = (Enter.apply(rows) @ self.fused.T).chunk(3, -1)
        heads = (each.unflatten(-1, (-1, 4)).transpose(1, 2) for each in parts)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(rows + Leave.apply(mixed @ self.out.T) + self.shift)


torch.manual_seed(0)
texts = torch.randint(11, (96, 7))
model = Attention()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for tokens in DataLoader(texts, 4, sampler=DistributedSampler(texts, world // width, rank // width, shuffle=False)):
    nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad, group=outer)
        weight.grad /= world // width
    optimizer.step()
    optimizer.zero_grad()
