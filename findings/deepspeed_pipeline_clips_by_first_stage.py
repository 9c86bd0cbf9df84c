"""Without ZeRO, a float32 pipeline clips by the norm of its first stage alone.

Seen in DeepSpeed 0.18.5 and 0.20.3.
Run: python deepspeed_pipeline_clips_by_first_stage.py   (exits 1 if it shows)
"""

import sys

import torch
from deepspeed_job import engine_for, moved, two_stages
from library_job import on_ranks


def work():
    engine = engine_for(two_stages(), gradient_clipping=1.0)
    engine.train_batch(iter([(torch.ones(4), torch.ones(4))]))  # eight gradients of 1, four on each stage
    return moved(engine)


seen, due = on_ranks(work), [round(8**-0.5, 4)]
print(f"clipped gradient: {seen}; due: {due}")
sys.exit(int(seen != due))
