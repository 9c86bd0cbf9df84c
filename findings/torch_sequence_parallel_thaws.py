"""`SequenceParallel` makes a frozen norm trainable.

Seen in torch 2.13.0. Run: python torch_sequence_parallel_thaws.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module


def trains(rank):
    norm = torch.nn.LayerNorm(4).requires_grad_(False)
    return parallelize_module(norm, init_device_mesh("cpu", (2,)), SequenceParallel()).weight.requires_grad


show("requires_grad of a frozen weight", trains, False)
