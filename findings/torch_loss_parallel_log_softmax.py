"""Under `loss_parallel`, `log_softmax` passes its gradient on unchanged, which is right only before a cross-entropy.

Seen in torch 2.13.0. Run: python torch_loss_parallel_log_softmax.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel


def gradient(rank):
    logits = distribute_tensor(torch.zeros(1, 4), init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_()
    with loss_parallel():
        logits.log_softmax(1).sum().backward()
    return logits.grad.full_tensor()[0, 0].item()


show("the gradient of the summed log_softmax of equal logits", gradient, 0.0)
