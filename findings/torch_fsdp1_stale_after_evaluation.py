"""After an evaluation between a backward pass and the update, FSDP1's next forward pass uses the old weights.

The evaluation leaves the root's weights gathered, and the optimizer updates only their shards.
Seen in torch 2.13.0. Run: python torch_fsdp1_stale_after_evaluation.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.fsdp import FullyShardedDataParallel


def output(rank):
    model = FullyShardedDataParallel(unit(), device_id=torch.device("cpu"), use_orig_params=True)
    optimizer, one = torch.optim.SGD(model.parameters(), lr=1.0), torch.ones(1, 1)
    model(one).backward()
    with torch.no_grad():
        model(one)
    optimizer.step()
    return model(one).item()


show("a weight of 1, after a step of -1", output, 0.0)
