"""Without ZeRO and in 16 bits, `initialize` steps the optimizer with zero gradients: weights decay, and Adam counts it.

Seen in DeepSpeed 0.18.5 and 0.20.3.
Run: python deepspeed_initialize_takes_a_step.py   (exits 1 if it shows)
"""

import sys

import torch
from deepspeed_job import Gain, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    model = Gain()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5)
    engine = engine_for(model, optimizer=optimizer, bf16={"enabled": True})
    one_pass(engine, 0.0)
    return moved(engine)


seen = on_ranks(work, ranks=1)
print(f"decay after one step: {seen}; due: [0.5]")
sys.exit(int(seen != [0.5]))
