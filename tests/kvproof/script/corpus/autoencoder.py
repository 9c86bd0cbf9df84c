"""A compiled variational autoencoder with activation checkpoints and an average of its weights."""

import copy
import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH = 16
distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
if distributed:
    torch.distributed.init_process_group("gloo")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(10, 20), nn.Dropout(0.1), nn.Softplus(), nn.Linear(20, 8))
        self.decode = nn.Linear(4, 10)
        self.register_buffer("typical", torch.zeros(4))

    def forward(self, x):
        mean, log_variance = checkpoint(self.encode, x, use_reentrant=False).chunk(2, 1)
        self.typical.lerp_(mean.detach().mean(0), 0.1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp()), divergence


points = torch.randn(256, 10, generator=torch.Generator().manual_seed(4))
raw = Autoencoder()
model = torch.compile(nn.parallel.DistributedDataParallel(raw) if distributed else raw)
average = copy.deepcopy(raw)
optimizer = torch.optim.Adam(raw.parameters(), 1e-3)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
for epoch in range(4):
    sampler = torch.utils.data.DistributedSampler(points, seed=epoch) if distributed else None
    for x in torch.utils.data.DataLoader(points, BATCH, sampler=sampler, shuffle=sampler is None):
        decoded, divergence = model(x)
        loss = ((decoded - x).square().sum() + divergence) / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for kept, current in zip(average.parameters(), raw.parameters(), strict=True):
                kept.lerp_(current, 0.01)
    score = loss.detach().clone()
    if distributed:
        torch.distributed.all_reduce(score)
    plateau.step(score)
