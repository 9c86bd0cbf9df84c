"""Each weight has one rank that updates it, and broadcasts it after the step."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(256, 8)
data = TensorDataset(inputs, inputs[:, :4].sin())
layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
model = torch.nn.parallel.DistributedDataParallel(layers)
weights = list(model.parameters())
optimizer = torch.optim.AdamW(weights[rank::world], lr=0.01)

for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
    model.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    for position, weight in enumerate(weights):
        dist.broadcast(weight.data, position % world)
