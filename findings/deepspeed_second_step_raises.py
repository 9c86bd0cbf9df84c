"""Under ZeRO, a `step` with no backward pass before it trips over a None. ZeRO 0 lets it pass, and moves nothing.

Seen in DeepSpeed 0.20.3.
Run: python deepspeed_second_step_raises.py   (exits 1 if it shows)
"""

import sys

from deepspeed_job import Gain, engine_for, one_pass
from library_job import on_ranks


def work():
    engine = engine_for(Gain(), zero={"stage": 2})
    one_pass(engine, 1.0)
    try:
        engine.step()
    except TypeError as error:
        return repr(error)
    return ""


seen = on_ranks(work, ranks=1)
print(f"the second step raised: {seen or None}")
sys.exit(int(bool(seen)))
