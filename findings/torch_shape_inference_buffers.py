"""A stage finds its shapes by a forward pass in training mode, which a batch norm counts.

Seen in torch 2.13.0. Run: python torch_shape_inference_buffers.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def batches(rank):
    norm, x = torch.nn.BatchNorm1d(1), torch.arange(4.0).unsqueeze(1)
    schedule = Schedule1F1B(PipelineStage(norm, rank, 2, torch.device("cpu")), 2, loss_fn=lambda out, _: out.mean())
    schedule.step(x) if rank == 0 else schedule.step(target=x)
    return norm.num_batches_tracked.item()


show("the micro-batches that a batch norm has counted", batches, 2)
