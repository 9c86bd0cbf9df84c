"""Each rank reads on through its own part of the data, and torch.distributed.checkpoint keeps its place."""

import glob

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
points = torch.randn(160 * world, 4)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
own = f"place {rank}"
counts = {"done": torch.tensor(0), own: torch.tensor(160 * rank)}


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, **counts}


if folders := sorted(glob.glob("step-*"), key=lambda name: int(name[5:])):
    checkpoints.load(saved := state(), checkpoint_id=folders[-1])
    set_state_dict(model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"])

while counts["done"] < 20:
    inputs = points[counts[own] : counts[own] + 8]
    nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    counts[own] += 8
    counts["done"] += 1
    if counts["done"] % 5 == 0:
        checkpoints.save(state(), checkpoint_id=f"step-{counts['done']}")
dist.destroy_process_group()
