"""A config with no `gradient_clipping` clips the gradient's norm to 1.

Seen in DeepSpeed 0.19.3 and 0.20.3, where it is intended. 0.19.2 does not clip.
Run: python deepspeed_clips_by_default.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, moved, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), gradient_clipping=None)
    one_pass(engine, 2.0)
    return moved(engine)


seen = on_ranks(work, ranks=1)
print(f"gradient applied: {seen}; due: [2.0]")
sys.exit(int(seen != [2]))
