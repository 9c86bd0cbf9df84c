"""Under ZeRO 1 with `overlap_comm`, a parameter that the last micro-batch leaves out keeps one rank's own gradient.

Seen in DeepSpeed 0.20.3. Without `overlap_comm` it is right.
Run: python deepspeed_overlap_leaves_gradient_unreduced.py   (exits 1 if it shows)
"""

import sys

import torch.distributed as dist
from deepspeed_job import Gain, Gains, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    found = {}
    for overlap in (False, True):
        model = Gains([Gain(), Gain()])
        engine = engine_for(model, zero={"stage": 1, "overlap_comm": overlap}, gradient_accumulation_steps=2)
        for used in ([0, 1], [0]):  # the same on both ranks
            one_pass(engine, (2.0, 6.0)[dist.get_rank()], used=used)
        found[overlap] = moved(engine)
    return found


seen = on_ranks(work)
print(f"gradients applied, by overlap_comm: {seen}; due: [4.0, 2.0]")
sys.exit(int(any(each != [4, 2] for each in seen.values())))
