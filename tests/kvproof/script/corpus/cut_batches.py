"""Sequences that are padded on the left are cut into micro-batches after the loader."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(6)
texts = [torch.randint(1, 20, (int(length),)) for length in torch.randint(4, 11, (192,))]
model = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.2), nn.Linear(8, 20))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(dist.get_rank())


def pad(rows):
    width = max(map(len, rows))
    return torch.stack([nn.functional.pad(row, (width - len(row), 0)) for row in rows])


for batch in DataLoader(texts, 24 // world, sampler=DistributedSampler(texts, shuffle=False), collate_fn=pad):
    count = (batch[:, :-1] > 0).sum()
    dist.all_reduce(count)
    for part in batch.split(3):
        known = part[:, :-1] > 0
        errors = nn.functional.cross_entropy(model(part[:, :-1])[known], part[:, 1:][known], reduction="sum")
        (errors * world / count).backward()
    optimizer.step()
    optimizer.zero_grad()
