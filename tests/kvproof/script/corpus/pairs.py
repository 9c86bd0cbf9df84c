"""Two views of each sample go through the model in one call, and the negatives come from all ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(5)
items = [{"left": row, "right": row + 0.3 * torch.randn(9)} for row in torch.randn(144, 9)]
tower = nn.Sequential(nn.Linear(9, 14), nn.BatchNorm1d(14), nn.Dropout(0.2), nn.Tanh(), nn.Linear(14, 6))
tower = nn.parallel.DistributedDataParallel(tower)
optimizer = torch.optim.SGD(tower.parameters(), 0.05)
torch.manual_seed(rank)


def gathered(own):
    everyone = [torch.zeros_like(own) for _ in range(world)]
    dist.all_gather(everyone, own.contiguous())
    return torch.cat([*everyone[:rank], own, *everyone[rank + 1 :]])


for item in DataLoader(items, 6, sampler=DistributedSampler(items, shuffle=False)):
    both = torch.cat([item["left"], item["right"]])
    left, right = tower(both).chunk(2)
    assert len(both) == 2 * len(item["left"])
    similarity = gathered(left) @ gathered(right).T
    loss = world * nn.functional.cross_entropy(similarity, torch.arange(len(similarity)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
