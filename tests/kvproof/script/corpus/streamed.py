"""A stream of files, which are shuffled with one seed and dealt out to the ranks and their loaders' workers."""

import random

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Records(IterableDataset):
    def __iter__(self):
        files = list(range(16))
        random.Random(5).shuffle(files)
        files = files[dist.get_rank() :: dist.get_world_size()]
        worker = get_worker_info()
        for file in files[worker.id :: worker.num_workers]:
            yield from torch.randn(12, 6, generator=torch.Generator().manual_seed(file))


dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for _ in range(2):
    for records in DataLoader(Records(), 6, num_workers=2):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(records[:, :5]), records[:, 5:]).backward()
        optimizer.step()
