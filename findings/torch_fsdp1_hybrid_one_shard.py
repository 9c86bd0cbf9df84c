"""FSDP1's `HYBRID_SHARD` does not reduce over the replicas where each has one device, so they part.

Seen in torch 2.13.0. Run: python torch_fsdp1_hybrid_one_shard.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy


def gradient(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    model = FullyShardedDataParallel(unit(), device_id=torch.device("cpu"), **options)
    model(torch.full((1, 1), 1.0 + 2 * rank)).backward()
    return next(model.parameters()).grad.item()


show("the mean of gradients 1 and 3", gradient, 2.0)
