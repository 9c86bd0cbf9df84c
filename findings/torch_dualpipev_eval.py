"""A V schedule's `eval` fails an assertion, as a stage hands a gradient to the one before it on the same rank.

Seen in torch 2.13.0, with `ScheduleZBVZeroBubble` too.
Run: python torch_dualpipev_eval.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.pipelining import PipelineStage, ScheduleDualPipeV


def outcome(rank):
    stages = [PipelineStage(unit(), number, 4, torch.device("cpu")) for number in (rank, 3 - rank)]
    schedule, ones = ScheduleDualPipeV(stages, 4, loss_fn=lambda out, _: out.mean()), torch.ones(4, 1)
    for call in (schedule.step, schedule.eval):
        call(ones, target=ones) if rank == 0 else call()
    return "evaluated"


show("a step, then an evaluation", outcome, "evaluated")
