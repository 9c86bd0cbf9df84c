"""`reduce(..., "mean")` adds in float16 before it divides, so a mean that float16 can hold comes back infinite.

Seen in accelerate 1.16.0. Run: python accelerate_mean_overflow.py   (exits 1 if the defect shows)
"""

import sys

import torch
from accelerate import Accelerator
from library_job import on_ranks

mean = on_ranks(lambda: Accelerator(cpu=True).reduce(torch.tensor(49152.0).half(), "mean").item())
print(f"the mean of 49152 and 49152, seen: {mean}; due: 49152.0")
sys.exit(int(mean != 49152))
