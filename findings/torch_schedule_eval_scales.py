"""`schedule.eval` divides the gradients that wait for the optimizer by the micro-batch count.

Seen in torch 2.13.0. Run: python torch_schedule_eval_scales.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def gradient(rank):
    layer, ones = unit(), torch.ones(4, 1)
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, torch.device("cpu")), 4, loss_fn=lambda out, _: out.mean())
    for call in (schedule.step, schedule.eval):
        call(ones) if rank == 0 else call(target=ones)
    return layer.weight.grad.item()


show("a gradient of 1, after an evaluation", gradient, 1.0)
