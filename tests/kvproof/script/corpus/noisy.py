"""A denoiser with dropout, on samples that its loader's workers augment. Each rank has a seed of its own."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Signals(Dataset):
    def __init__(self):
        self.signals = torch.randn(64, 10)
        self.source = np.random.default_rng(rank)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        return signal.flip(0) if random.random() < 0.5 else signal


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
signals = Signals()
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(10, 24), nn.Dropout(0.1), nn.Linear(24, 10)))
torch.manual_seed(1 + rank)
sampler = DistributedSampler(signals)
loader = DataLoader(signals, 8, sampler=sampler, num_workers=2)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for clean in loader:
        noisy = clean + 0.3 * torch.randn_like(clean)
        optimizer.zero_grad()
        nn.functional.mse_loss(net(noisy), clean).backward()
        optimizer.step()
