"""FSDP2 divides float16 gradients by only about the root of the device count before it adds them up.

So from 3 devices on, their sum overflows where the mean fits. It does so on purpose, to lose less to underflow. DDP
divides by the whole count first, and gives the mean.
Seen in torch 2.13.0. Run: python torch_fsdp2_float16_overflow.py   (exits 1 if the defect shows)
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

DEVICES, DUE = 4, 49152.0


def gradient(rank, folder, seen):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", DEVICES), rank=rank, world_size=DEVICES)
    model = torch.nn.Linear(1, DEVICES, bias=False, dtype=torch.float16)
    fully_shard(model, mesh=init_device_mesh("cpu", (DEVICES,)))
    model(torch.tensor([DUE], dtype=torch.float16)).sum().backward()
    seen[rank] = model.weight.grad.to_local().item()
    dist.barrier()


if __name__ == "__main__":
    seen = torch.zeros(DEVICES).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(gradient, (folder, seen), nprocs=DEVICES, start_method="fork")
    print(f"the mean of {DEVICES} gradients of {DUE}: seen {seen.tolist()}, due {DUE}")
    sys.exit(int(any(seen != DUE)))
