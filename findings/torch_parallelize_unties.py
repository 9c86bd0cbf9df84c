"""`parallelize_module` unties an embedding and its head, and says nothing. Tying them again afterwards is right.

Seen in torch 2.13.0. Run: python torch_parallelize_unties.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def parameters(rank):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": RowwiseParallel(), "1": ColwiseParallel()})
    return len(list(model.parameters()))


show("the parameters of a tied pair", parameters, 1)
