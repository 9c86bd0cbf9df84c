"""`mse_loss`, `huber_loss` and `smooth_l1_loss` of a batch-sharded DTensor have W times their gradient on W devices.

Their backward pass divides by the elements of one shard.
Seen in torch 2.13.0. Run: python torch_mean_loss_of_shards.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def gradient(rank):
    x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    torch.nn.functional.mse_loss(x, torch.zeros_like(x)).backward()
    return x.grad.full_tensor()[0].item()


show("the gradient of the mean square of four ones", gradient, 0.5)
