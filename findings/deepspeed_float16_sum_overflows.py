"""Without ZeRO, float16 gradients are added up before they are divided, so a step whose mean fits is skipped.

Seen in DeepSpeed 0.20.3. ZeRO 1 to 3 divide first.
Run: python deepspeed_float16_sum_overflows.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), fp16={"enabled": True, "loss_scale": 1})
    one_pass(engine, 40000.0)
    return engine.skipped_steps


seen = on_ranks(work)
print(f"steps skipped with a gradient of 40000 on each of two ranks: {seen}; due: 0")
sys.exit(int(seen != 0))
