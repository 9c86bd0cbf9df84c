"""DDP for some epochs, with a linear decay whose length lives only in a closure."""

import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(3)
points = torch.randn(320, 5)
sampler = DistributedSampler(points)
loader = DataLoader(points, 4, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def decay(n):
    return lr_scheduler.LambdaLR(optimizer, lambda k: max(0, 1 - k / n))


def train(batch):
    optimizer.zero_grad()
    (model(batch) - batch.flip(1)).square().mean().backward()
    optimizer.step()


scheduler = decay(3 * len(loader))
done = 0
for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in loader:
        train(batch)
        scheduler.step()
        done += 1
