"""On gloo, a mean over the ranks is added in float16 before it is divided, so one that float16 can hold is infinite.

Seen in lightning 2.6.6. Run: python lightning_mean_overflow.py   (exits 1 if the defect shows)
`Trainer`'s strategy reduces with the same function.
"""

import sys

import lightning
import torch
from library_job import on_ranks


def reduce():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric.all_reduce(torch.tensor(49152.0).half(), reduce_op="mean").item()


mean = on_ranks(reduce)
print(f"the mean of 49152 and 49152, seen: {mean}; due: 49152.0")
sys.exit(int(mean != 49152))
