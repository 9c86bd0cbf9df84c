"""Starts a process for each rank, with other arguments that are named like a rank or a size."""

import argparse
import multiprocessing
import os

import torch


def work(lora_rank, rank, world_size, options):
    assert (lora_rank, options.size, options.top_rank) == (8, 32, 1)
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(options.size, lora_rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(4, options.size)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    options = argparse.Namespace(size=32, top_rank=1)
    count = int(os.environ.get("WORLD_SIZE", 3))
    processes = [multiprocessing.Process(target=work, args=(8, rank, count, options)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
