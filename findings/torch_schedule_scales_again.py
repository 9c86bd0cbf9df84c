"""Each call of a pipeline's schedule divides all of `.grad` by the micro-batch count, earlier calls' gradients too.

`scale_grads=False`, with a loss that is scaled instead, avoids it.
Seen in torch 2.13.0. Run: python torch_schedule_scales_again.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def gradient(rank):
    layer, ones = unit(), torch.ones(4, 1)
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, torch.device("cpu")), 4, loss_fn=lambda out, _: out.mean())
    for call in (schedule.step, schedule.step):
        call(ones) if rank == 0 else call(target=ones)
    return layer.weight.grad.item()


show("two gradients of 1, accumulated", gradient, 2.0)
