"""Under a zero-bubble schedule, DDP stages do not reduce their gradients, so the replicas part.

Seen in torch 2.13.0. Run: python torch_zero_bubble_ddp.py   (exits 1 if the defect shows)
"""

import torch
from gloo_job import show, unit
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.nn.parallel import DistributedDataParallel


def gradients(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    layers = {number: unit() for number in (rank // 2, rank // 2 + 2)}
    wrapped = {n: DistributedDataParallel(each, process_group=mesh.get_group("dp")) for n, each in layers.items()}
    stages = [PipelineStage(m, n, 4, torch.device("cpu"), group=mesh.get_group("pp")) for n, m in wrapped.items()]
    schedule, x = (
        ScheduleInterleavedZeroBubble(stages, 4, loss_fn=lambda out, _: out.mean()),
        torch.full((4, 1), 1.0 + rank % 2 * 2),
    )
    schedule.step(x) if 0 in layers else schedule.step(target=x)
    return [layer.weight.grad.item() for layer in layers.values()]


show("the mean of gradients 1 and 3, in two stages", gradients, [2.0, 2.0], ranks=4)
