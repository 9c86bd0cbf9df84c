"""Under a zero-bubble schedule, FSDP2 units within a stage get a part of their gradient, or none.

It is right with `reshard_after_forward=False`, or with one unit to a stage.
Seen in torch 2.13.0. Run: python torch_zero_bubble_fsdp2.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble


def gradients(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    modules = {number: torch.nn.Sequential(unit(), unit()) for number in (rank // 2, rank // 2 + 2)}
    for module in modules.values():
        for part in (*module, module):
            fully_shard(part, mesh=mesh["dp"])
    stages = [PipelineStage(m, n, 4, torch.device("cpu"), group=mesh.get_group("pp")) for n, m in modules.items()]
    schedule, ones = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=lambda out, _: out.mean()), torch.ones(4, 1)
    schedule.step(ones) if 0 in modules else schedule.step(target=ones)
    found = [module[0].weight.grad for module in modules.values()]
    return [each if each is None else each.full_tensor().item() for each in found]


show("the gradients of two stages", gradients, [1.0, 1.0], ranks=4)
