"""Where ranks use different parameters of one size, ZeRO mixes their gradients. Unequal sizes abort a rank.

Seen in DeepSpeed 0.20.3 under ZeRO 1 and 2, and under ZeRO 3 with no leaf module. ZeRO 0 is right.
Run: python deepspeed_unused_gradients_mixed.py   (exits 1 if it shows)
"""

import sys

import torch.distributed as dist
from deepspeed_job import Gain, Gains, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    found, rank = {}, dist.get_rank()
    for stage in range(4):
        engine = engine_for(Gains([Gain(), Gain()]), zero={"stage": stage})
        one_pass(engine, (2.0, 8.0)[rank], used=[rank])
        found[stage] = moved(engine)
    return found


seen = on_ranks(work)
print(f"gradients applied, by ZeRO stage: {seen}; due: [1.0, 4.0]")
sys.exit(int(any(each != [1, 4] for each in seen.values())))
