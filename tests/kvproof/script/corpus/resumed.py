"""Saves all its state every 5 steps, in the middle of epochs too, and goes on from that file if it finds one."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
points = torch.randn(96, 6)
data = TensorDataset(points, points[:, :2].sin())
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=6, sampler=sampler, generator=torch.Generator())
net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.Tanh(), nn.Linear(12, 2))
model = nn.parallel.DistributedDataParallel(net)
average = {name: weight.detach().clone() for name, weight in net.named_parameters()}
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=6)
parts = {"net": net, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
torch.manual_seed(1 + rank)

done = ramp = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    average = saved["average"]
    done = saved["done"]
    ramp = saved["ramp"]
    torch.set_rng_state(saved["generators"][rank])

for epoch in range(done // len(loader), 3):
    sampler.set_epoch(epoch)
    for position, (inputs, targets) in enumerate(loader):
        if epoch * len(loader) + position < done:
            continue
        outputs = model(inputs)
        loss = nn.functional.mse_loss(outputs, targets) + min(1, ramp / 50) * outputs.abs().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        done, ramp = done + 1, ramp + 1
        for name, weight in net.named_parameters():
            average[name].lerp_(weight.detach(), 0.1)
        if done % 5 == 0:
            generators = [None] * dist.get_world_size()
            dist.all_gather_object(generators, torch.get_rng_state())
            state = {name: part.state_dict() for name, part in parts.items()}
            state.update(average=average, done=done, ramp=ramp, generators=generators)
            if rank == 0:
                torch.save(state, "last.pt")
            dist.barrier()
dist.destroy_process_group()
