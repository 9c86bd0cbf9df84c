"""No DDP and no DataLoader: a fixed global batch is sliced by rank, and gradients are all-reduced by hand."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
RANK, WORLD, BATCH = dist.get_rank(), dist.get_world_size(), 24

source = torch.Generator().manual_seed(1)
inputs = torch.randn(480, 6, generator=source)
targets = inputs.sin().sum(1, keepdim=True)

model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
for parameter in model.parameters():
    dist.broadcast(parameter.data, src=0)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(30):
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * min(1, (step + 1) / 16)
    chosen = torch.randperm(len(inputs), generator=source)[:BATCH]
    mine = chosen[RANK::WORLD]
    loss = (model(inputs[mine]) - targets[mine]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= WORLD
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
