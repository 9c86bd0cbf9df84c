"""On gloo, `all_reduce` with `ReduceOp.AVG` overflows in float16 although the mean is representable.

Seen in torch 2.13.0. Run: python torch_average_overflow.py   (exits 1 if the defect shows)
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist

DUE = 49152.0


def average(rank, folder, seen):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    value = torch.tensor([DUE], dtype=torch.float16)
    dist.all_reduce(value, op=dist.ReduceOp.AVG)
    seen[rank] = value.item()


if __name__ == "__main__":
    seen = torch.zeros(2).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(average, (folder, seen), nprocs=2, start_method="fork")
    print(f"the mean of {DUE} and {DUE}: seen {seen.tolist()}, due {DUE}")
    sys.exit(int(any(seen != DUE)))
