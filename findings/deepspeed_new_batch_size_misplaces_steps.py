"""After `set_train_batch_size`, updates fall in the wrong places: the count of micro-batches runs on from the old size.

Seen in DeepSpeed 0.20.3. The pipeline engine is right.
Run: python deepspeed_new_batch_size_misplaces_steps.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), gradient_accumulation_steps=3)
    for passes in (3, 2):
        engine.set_train_batch_size(passes)
        for _ in range(passes):
            one_pass(engine, 3.0)
    return moved(engine)


seen = on_ranks(work, ranks=1)
print(f"the sum of two updates: {seen}; due: [6.0]")
sys.exit(int(seen != [6]))
