"""The mean `nll_loss` of a batch-sharded DTensor is a mean of the shards' means, whatever labels each ignores.

Seen in torch 2.13.0. Run: python torch_ignored_labels_of_shards.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def loss(rank):
    mesh = init_device_mesh("cpu", (2,))
    logs, labels = -torch.tensor([[1.0], [9.0], [4.0], [4.0]]), torch.tensor([0, -100, 0, 0])
    sharded = (distribute_tensor(each, mesh, [Shard(0)]) for each in (logs, labels))
    return torch.nn.functional.nll_loss(*sharded).full_tensor().item()


show("the mean of 1, 4 and 4", loss, 3.0)
