"""Under `Join`, the parameters in the ZeRO shard of a rank that has run out stop learning, on every rank.

That rank still steps its shard, but DDP never hands it the reduced gradients.
Seen in torch 2.13.0. Run: python torch_join_zero_stale_shard.py   (exits 1 if the defect shows)
"""

import os
import sys
import tempfile

import torch
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer


def train(rank, folder, moved):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/zero", rank=rank, world_size=2)
    layer = torch.nn.Linear(1, 1)  # the weight and the bias always have equal gradients, and go to different shards
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    ddp = torch.nn.parallel.DistributedDataParallel(layer)
    zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=1.0)
    with Join([ddp, zero]):
        for _ in range(3 if rank else 1):
            ddp(torch.ones(1)).backward()
            zero.step()
            zero.zero_grad()
    moved[rank] = torch.tensor([layer.weight.item(), layer.bias.item()])


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    moved = torch.zeros(2, 2).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (folder, moved), 2, start_method="fork")
    print(f"weight and bias on each rank, after gradients of 1, 0.5 and 0.5: seen {moved.tolist()}, due -2.0")
    sys.exit(int((moved != -2).any()))
