"""Validates 37 samples, shared out among the ranks, after each epoch, and keeps the best weights."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
points = torch.randn(101, 6)
train, held_out = random_split(TensorDataset(points, points[:, :3].argmax(1)), [64, 37])
net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
sampler = DistributedSampler(train)


@torch.no_grad()
def validate():
    net.eval()
    sums = torch.zeros(3)
    for inputs, labels in DataLoader(held_out, batch_size=8, sampler=range(rank, len(held_out), world)):
        scores = net(inputs)
        loss, right = nn.functional.cross_entropy(scores, labels, reduction="sum"), (scores.argmax(1) == labels).sum()
        sums += torch.tensor([loss, right, len(labels)])
        print(f"batch loss {loss / len(labels):.4f}")
    dist.all_reduce(sums)
    net.train()
    return (sums[:2] / sums[2]).tolist()


best = float("inf")
for epoch in range(2):
    began = time.time()
    sampler.set_epoch(epoch)
    for inputs, labels in DataLoader(train, batch_size=8, sampler=sampler):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    mean, accuracy = validate()
    if rank == 0:
        print(f"{time.time() - began:.4f} s: train {loss:.4f} loss {mean:.4f} accuracy {accuracy:.4f}")
        if mean < best:
            best = mean
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, "best.pt")
dist.barrier()
net.load_state_dict(torch.load("best.pt")["net"])
dist.destroy_process_group()
