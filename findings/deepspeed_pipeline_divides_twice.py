"""A pipeline's earlier stages divide their gradients by the number of micro-batches once more.

Seen in DeepSpeed 0.18.5 and 0.19.2. 0.19.3 is right.
Run: python deepspeed_pipeline_divides_twice.py   (exits 1 if it shows)
"""

import sys

import torch
from deepspeed_job import engine_for, moved, two_stages
from library_job import on_ranks


def work():
    engine = engine_for(two_stages(), gradient_accumulation_steps=4)
    engine.train_batch(iter([(torch.ones(4), torch.ones(4))] * 4))
    return moved(engine)


seen = on_ranks(work)
print(f"gradient applied on the first stage: {seen}; due: [1.0]")
sys.exit(int(seen != [1]))
