"""Under ZeRO 3, `safe_set_full_fp32_param` raises on the last rank for a weight whose size the ranks do not divide.

Seen in DeepSpeed 0.20.3.
Run: python deepspeed_uneven_assignment_raises.py   (exits 1 if it shows)
"""

import sys

import torch
import torch.distributed as dist
from deepspeed_job import Gain, deepspeed, engine_for
from library_job import on_ranks


def work():
    model, error, found = Gain(5), "", [None, None]
    engine_for(model, zero={"stage": 3})
    try:
        deepspeed.utils.safe_set_full_fp32_param(model.weight, torch.zeros(5))
    except RuntimeError as raised:
        error = str(raised)
    dist.all_gather_object(found, error)
    return found


seen = on_ranks(work)
print(f"errors by rank: {seen}")
sys.exit(int(any(seen)))
