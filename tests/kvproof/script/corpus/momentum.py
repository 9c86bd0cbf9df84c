"""A student, a momentum teacher with a centre, a queue of its keys, and an average of the weights to evaluate."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
views = torch.randn(192, 1, 10) + 0.3 * torch.randn(192, 2, 10)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(1, 6))
        self.register_buffer("queue", F.normalize(torch.randn(96, 6), dim=1))

    @torch.no_grad()
    def update(self, keys):
        mean = keys.mean(0, keepdim=True)
        dist.all_reduce(mean)
        self.centre = 0.9 * self.centre + 0.1 * mean / world
        parts = [torch.empty_like(keys) for _ in range(world)]
        dist.all_gather(parts, keys)
        rows = torch.cat(parts[::-1])
        self.queue = torch.cat([F.normalize(rows, dim=1), self.queue])[:96]


student = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 6))
model = nn.parallel.DistributedDataParallel(student)
teacher, memory = copy.deepcopy(student).requires_grad_(False), Memory()
average = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = DataLoader(views, batch_size=48 // world, sampler=DistributedSampler(views))
for epoch in range(6):
    loader.sampler.set_epoch(epoch)
    for pair in loader:
        with torch.no_grad():
            keys = teacher(pair[:, 1])
        queries = model(pair[:, 0])
        loss = -(F.softmax((keys - memory.centre) / 0.5, dim=1) * queries.log_softmax(1)).sum(1).mean()
        loss = loss + 0.1 * (queries @ memory.queue.T).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        memory.update(keys)
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)
        if rank == 0:
            torch._foreach_lerp_(list(average.parameters()), [each.data for each in student.parameters()], 0.1)
    if rank == 0:
        with torch.no_grad():
            print(F.mse_loss(average(views[:, 0]), average(views[:, 1])))
dist.destroy_process_group()
