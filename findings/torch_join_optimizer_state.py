"""After `Join`, DDP's replicas have the same weights but not the same optimizer state, and the next update parts them.

Seen in torch 2.13.0. Run: python torch_join_optimizer_state.py   (exits 1 if the defect shows)
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join


def train(rank, rendezvous, weights):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def update(x):
        model(torch.tensor([x])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with Join([model]):
        for x in [[1.0], [1.0, -8.0, -8.0]][rank]:  # rank 0 runs out first
            update(x)
    update(1.0)  # the next epoch begins
    weights[rank] = layer.weight.item()
    print(f"rank {rank}: weight {weights[rank]:.6f}, Adam's step {optimizer.state[layer.weight]['step']:.0f}")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    weights = torch.zeros(2).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"file://{folder}/job", weights), 2, start_method="fork")
    print(f"seen: the replicas differ by {abs(weights[0] - weights[1]):.6f}; due: 0")
    sys.exit(int(weights[0] != weights[1]))
