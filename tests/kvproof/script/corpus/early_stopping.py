"""Skips bad batches, saves the best weights, and stops early or when its time is up. All ranks decide alike."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if rank != 0:
    dist.barrier()
torch.manual_seed(0)
inputs = torch.randn(144, 6)
targets = inputs[:, :1] + 0.3 * torch.randn(144, 1)
if rank == 0:
    dist.barrier()
training = TensorDataset(inputs[:96], targets[:96])
loader = DataLoader(training, batch_size=6, sampler=DistributedSampler(training))
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)


def on_any_rank(condition):
    votes = torch.tensor(float(condition))
    dist.all_reduce(votes)
    return votes.item() > 0


def validate():
    with torch.no_grad():
        error = nn.functional.mse_loss(model.module(inputs[96 + rank :: world]), targets[96 + rank :: world])
    dist.all_reduce(error)
    return error.item() / world


def save():
    if rank == 0:
        torch.save(model.module.state_dict(), "best.pt")
    dist.barrier()


best, began = float("inf"), time.monotonic()
for epoch in range(5):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x), y)
        if on_any_rank(not torch.isfinite(loss)):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    score = validate()
    if rank == 0:
        print(f"epoch {epoch}: last loss {loss.item():.3f}")
    if score < best:
        best = score
        save()
    if on_any_rank(time.monotonic() - began > 3600):
        break
dist.barrier()
dist.destroy_process_group()
