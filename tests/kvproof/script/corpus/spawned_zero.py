"""Starts its own ranks, slices its dataset by rank, and shards the optimizer's state."""

import os

import torch
import torch.multiprocessing as mp
from torch.distributed.optim import ZeroRedundancyOptimizer


def worker(rank, world_size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    torch.distributed.init_process_group("gloo", rank=rank, world_size=world_size)
    torch.manual_seed(5)
    points = torch.rand(1200, 5)
    own = torch.utils.data.TensorDataset(points[rank::world_size], points[rank::world_size].cumsum(1))
    batches = torch.utils.data.DataLoader(own, batch_size=10, shuffle=True)
    layers = torch.nn.Sequential(torch.nn.Linear(5, 20), torch.nn.GELU(), torch.nn.Linear(20, 5))
    ddp = torch.nn.parallel.DistributedDataParallel(layers)
    zero = ZeroRedundancyOptimizer(ddp.parameters(), optimizer_class=torch.optim.Adam, lr=0.01)
    for _ in range(2):
        for point, target in batches:
            zero.zero_grad()
            torch.nn.functional.mse_loss(ddp(point), target).backward()
            zero.step()


if __name__ == "__main__":
    count = int(os.environ.get("WORLD_SIZE", 2))
    mp.spawn(worker, args=(count,), nprocs=count)
