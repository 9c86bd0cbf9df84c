"""A mixture of experts with a routing bias, whose targets are scaled by a running mean that an object keeps."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
features = torch.randn(384, 6) * 2 + 1
data = TensorDataset(features, features @ torch.randn(6, 2))


class Running:
    def __init__(self, value):
        self.value = value

    def add(self, new):
        self.value = 0.9 * self.value + 0.1 * new


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 4), nn.Linear(6, 8)
        self.register_buffer("bias", torch.zeros(4))
        self.load = torch.zeros(4)

    def forward(self, x):
        scores = self.router(x).softmax(1)
        chosen = F.one_hot((scores + self.bias).argmax(1), 4)
        self.load += chosen.sum(0)
        return (self.experts(x).view(-1, 4, 2) * (chosen * scores)[..., None]).sum(1)


def mean_over_ranks(value):
    dist.all_reduce(value)
    return value / world


def main():
    net = Mixture()
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = DataLoader(data, batch_size=32 // world, sampler=DistributedSampler(data))
    scale, meter = Running(1.0), Running(0.0)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            scale.add(mean_over_ranks(y.abs().mean()).item())
            loss = F.mse_loss(model(x), y / scale.value)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            meter.add(loss.item())
            dist.all_reduce(net.load)
            net.bias = net.bias + 0.01 * (net.load.mean() - net.load)
            net.load.zero_()
        print(rank, f"{meter.value:.3f}")


main()
dist.destroy_process_group()
