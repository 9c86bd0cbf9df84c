"""`initialize` gives every rank the first one's parameters, but not its buffers.

Seen in DeepSpeed 0.20.3.
Run: python deepspeed_buffers_not_broadcast.py   (exits 1 if it shows)
"""

import sys

import torch
import torch.distributed as dist
from deepspeed_job import Gain, engine_for
from library_job import on_ranks


def work():
    model, found = Gain(), [None, None]
    model.register_buffer("table", torch.tensor(float(dist.get_rank())))
    engine_for(model)
    dist.all_gather_object(found, model.table.item())
    return found


seen = on_ranks(work)
print(f"the buffer on each rank: {seen}; due: [0.0, 0.0]")
sys.exit(int(seen != [0, 0]))
