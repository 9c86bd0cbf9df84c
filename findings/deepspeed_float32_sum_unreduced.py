"""Under ZeRO 1, bfloat16 gradients that are accumulated in float32 are reduced before the last micro-batch is added.

Seen in DeepSpeed 0.18.5. 0.19.2 is right.
Run: python deepspeed_float32_sum_unreduced.py   (exits 1 if it shows)
"""

import sys

import torch.distributed as dist
from deepspeed_job import Gain, engine_for, one_pass
from library_job import on_ranks


def work():
    options = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = engine_for(Gain(), zero={"stage": 1}, gradient_accumulation_steps=2, **options)
    for _ in range(2):
        one_pass(engine, (1.0, 3.0)[dist.get_rank()])
    return (1 - engine.module.weight).tolist()


seen = on_ranks(work)
print(f"gradient applied, by element: {seen}; due: 2.0 in each")
sys.exit(int(set(seen) != {2}))
