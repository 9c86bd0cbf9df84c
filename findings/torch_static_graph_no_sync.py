"""DDP with `static_graph=True` fails an internal assertion if its first backward pass is under `no_sync`.

Seen in torch 2.13.0. Run: python torch_static_graph_no_sync.py   (exits 1 if the defect shows)
"""

import os
import sys

import torch
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layer = torch.nn.Linear(1, 1, bias=False)
model = torch.nn.parallel.DistributedDataParallel(layer, static_graph=True)
try:
    with model.no_sync():
        model(torch.ones(1)).backward()
    model(torch.ones(1)).backward()
    seen = layer.weight.grad.item()
except (RuntimeError, SystemError) as error:
    seen = repr(error)
print(f"the gradient of two passes: seen {seen}, due 2.0")
sys.exit(int(seen != 2.0))
