"""Without ZeRO, float16 gradients are divided by a loss scale that the loss was never multiplied by.

Seen in DeepSpeed 0.18.5 and 0.20.3. At the default scale of 65536, SGD all but stands still.
Run: python deepspeed_float16_loss_unscaled.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), fp16={"enabled": True, "initial_scale_power": 4})
    one_pass(engine, 1.0)
    return moved(engine)


seen = on_ranks(work, ranks=1)
print(f"gradient applied: {seen}; due: [1.0]")
sys.exit(int(seen != [1]))
