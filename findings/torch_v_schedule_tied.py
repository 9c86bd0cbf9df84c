"""A V schedule divides a weight that two stages of one rank share by the micro-batch count twice.

`scale_grads=False`, with a loss that is scaled instead, avoids it.
Seen in torch 2.13.0. Run: python torch_v_schedule_tied.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble


def gradient(rank):
    first, last = unit(), unit()
    last.weight = first.weight
    stages = [PipelineStage(m, n, 4, torch.device("cpu")) for n, m in ((rank, first), (3 - rank, last))]
    schedule, ones = ScheduleZBVZeroBubble(stages, 4, loss_fn=lambda out, _: out.mean()), torch.ones(4, 1)
    schedule.step(ones, target=ones) if rank == 0 else schedule.step()
    return first.weight.grad.item()


show("the sum of two gradients of 1", gradient, 2.0)
