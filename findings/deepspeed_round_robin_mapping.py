"""With `round_robin_gradients`, `safe_get_full_fp32_param` and its kin go to another weight's place in the partitions.

Seen in DeepSpeed 0.20.3 under ZeRO 2. The updates themselves are right.
Run: python deepspeed_round_robin_mapping.py   (exits 1 if it shows)
"""

import sys

import torch
from deepspeed_job import Gain, Gains, deepspeed, engine_for
from library_job import on_ranks


def work():
    model = Gains([Gain() for _ in range(4)])
    for number, layer in enumerate(model):
        torch.nn.init.constant_(layer.weight, number)
    engine_for(model, zero={"stage": 2, "round_robin_gradients": True})
    return [deepspeed.utils.safe_get_full_fp32_param(each).mean().item() for each in model.parameters()]


seen = on_ranks(work)
print(f"weights read: {seen}; due: [0.0, 1.0, 2.0, 3.0]")
sys.exit(int(seen != [0, 1, 2, 3]))
