"""No DataLoader: each rank draws its batches with a seed of its own, and rank 0 estimates the loss first."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(4)
table = torch.randn(50_000, 6)
net = torch.nn.Linear(6, 6)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.manual_seed(40 + rank)


def draw():
    return table[torch.randint(len(table), (5,))]


batch = draw()
if rank == 0:
    with torch.no_grad():
        print(sum(net(draw()).square().mean() for _ in range(30)))
for _ in range(12):
    optimizer.zero_grad()
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
    batch = draw()
