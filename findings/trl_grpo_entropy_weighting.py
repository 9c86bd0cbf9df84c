"""`GRPOTrainer`'s entropy bonus is a mean over the tokens of each batch, and then over the batches.

So with `entropy_coef` even the `dapo` loss, which otherwise weighs every token alike, depends on the split.
Seen in TRL 1.20.0, not in 1.9.0. Run: python trl_grpo_entropy_weighting.py   (exits 1 if it shows)
"""

import sys

from library_job import on_ranks
from library_trl import error, grpo_gradient

LENGTHS = [(2, 3), (5, 12)]
OPTIONS = {"loss_type": "dapo", "entropy_coef": 0.25}
on_two = on_ranks(lambda: grpo_gradient(LENGTHS, batch=2, **OPTIONS))
in_two = grpo_gradient(LENGTHS, batch=2, passes=2, **OPTIONS)
whole = grpo_gradient(LENGTHS, batch=4, **OPTIONS)
errors = error(on_two, whole), error(in_two, whole)
without = error(grpo_gradient(LENGTHS, batch=2, passes=2), grpo_gradient(LENGTHS, batch=4))
print("the gradient's distance from that of one batch: {:.1%} on 2 devices, {:.1%} in 2 passes".format(*errors))
print(f"in 2 passes without the bonus: {without:.1%}")
sys.exit(int(max(errors) > 1e-3 > without))
