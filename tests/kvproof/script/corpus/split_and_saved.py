"""An MLP split with DTensor, with an evaluation and a distributed checkpoint to resume from."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
width = min(2, dist.get_world_size())
mesh = init_device_mesh("cpu", (dist.get_world_size() // width, width), mesh_dim_names=("outer", "inner"))
outer = mesh["outer"]
torch.manual_seed(0)
points = list(zip(torch.randn(64, 6), torch.randn(64, 3), strict=True))
training, held_out = points[:48], points[48:]
model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.GELU(), torch.nn.Linear(16, 3))
parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=outer)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state_after(epochs):
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "epochs": epochs}


def batches(samples):
    return DataLoader(samples, 4, sampler=DistributedSampler(samples, outer.size(), outer.get_local_rank(), False))


first = 0
if os.path.exists("saved"):
    dcp.load(state := state_after(0), checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    first = state["epochs"]

for epoch in range(first, 3):
    model.train()
    for given, wanted in batches(training):
        (model(given) - wanted).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        total = sum((model(given) - wanted).square().sum() for given, wanted in batches(held_out))
    dist.all_reduce(total, group=outer.get_group())
    if dist.get_rank() == 0:
        print(f"held-out error {total.item() / len(held_out):.5f}")
    dcp.save(state_after(epoch + 1), checkpoint_id="saved")
