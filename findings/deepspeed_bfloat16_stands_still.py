"""Without ZeRO, bfloat16 gradients are divided by a loss scale of 65536 that the loss was never multiplied by.

Seen in DeepSpeed 0.18.5. 0.19.2 is right.
Run: python deepspeed_bfloat16_stands_still.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), bf16={"enabled": True})
    one_pass(engine, 1.0)
    return moved(engine)


seen = on_ranks(work, ranks=1)
print(f"gradient applied: {seen}; due: [1.0]")
sys.exit(int(seen != [1]))
