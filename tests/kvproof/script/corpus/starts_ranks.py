"""Forks a process for each rank, and takes their number from its own flag."""

import argparse

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(me, count):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=me, world_size=count)
    torch.manual_seed(3)
    data = TensorDataset(torch.randn(96, 6), torch.randn(96, 2))
    sampler = DistributedSampler(data, count, me)
    model = torch.nn.Linear(6, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model = torch.nn.parallel.DistributedDataParallel(model)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 4, sampler=sampler):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()


def start(count):
    torch.multiprocessing.start_processes(train, (count,), count, start_method="fork")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--copies", type=int, default=2)
    start(parser.parse_args().copies)
