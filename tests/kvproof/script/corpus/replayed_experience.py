"""Q-learning with no loader. Each rank has its own environment and replay buffer, and all share a mean reward."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
values = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
model = nn.parallel.DistributedDataParallel(values)
target = copy.deepcopy(values)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
torch.manual_seed(1 + rank)
seen = {"states": torch.zeros(80, 4), "rewards": torch.zeros(80)}
position, typical = torch.randn(4), torch.zeros(())
for tick in range(79):
    seen["states"][tick], seen["rewards"][tick] = position, -position.abs().sum()
    seen["states"][tick + 1] = position = 0.9 * position + 0.3 * torch.randn(4)
    if tick >= 32:
        rows = torch.randint(tick, (16,))
        reward = seen["rewards"][rows].mean()
        dist.all_reduce(reward)
        typical = 0.9 * typical + 0.1 * reward / world
        with torch.no_grad():
            due = seen["rewards"][rows] - typical + 0.9 * target(seen["states"][rows + 1]).amax(1)
        loss = F.mse_loss(model(seen["states"][rows])[:, 0], due)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if tick % 2:
            target.load_state_dict(values.state_dict())
dist.destroy_process_group()
