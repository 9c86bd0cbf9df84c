"""An optimizer that averages the gradients in its step, and shares out the rows of each weight with their momentum."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class TrustedMomentum(torch.optim.Optimizer):
    def __init__(self, weights, lr, weight_decay):
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                gradient = weight.grad / world
                dist.all_reduce(gradient)
                rows = weight.chunk(world)[rank]
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(rows))
                momentum.mul_(0.9).add_(gradient.chunk(world)[rank] + group["weight_decay"] * rows)
                squares = torch.stack([rows.square().sum(), momentum.square().sum()])
                dist.all_reduce(squares)
                moved = rows - group["lr"] * (squares[0] / squares[1]).sqrt() * momentum
                dist.all_gather(list(weight.data.chunk(world)), moved)


torch.manual_seed(0)
inputs = torch.randn(256, 8)
data = TensorDataset(inputs, inputs[:, :4].sin())
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
optimizer = TrustedMomentum(model.parameters(), lr=0.01 * world, weight_decay=0.01)

for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
