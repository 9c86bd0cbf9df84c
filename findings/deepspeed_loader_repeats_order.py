"""The engine's loader shuffles every epoch in the same order, on one device too.

Seen in DeepSpeed 0.20.3.
Run: python deepspeed_loader_repeats_order.py   (exits 1 if it shows)
"""

import sys

import torch
from deepspeed_job import Gain, engine_for
from library_job import on_ranks


def work():
    samples = torch.utils.data.TensorDataset(torch.arange(12))
    loader = engine_for(Gain()).deepspeed_io(samples, pin_memory=False, num_local_io_workers=0)
    return [[sample.item() for (sample,) in loader] for _ in range(2)]


first, second = on_ranks(work, ranks=1)
print(f"first epoch: {first}; second: {second}")
sys.exit(int(first == second))
