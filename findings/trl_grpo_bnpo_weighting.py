"""`GRPOTrainer`'s `bnpo` loss divides by the tokens of each batch, so its gradient depends on the split.

TRL's documentation says that results may vary slightly. `dapo` is the same loss with the whole batch's count.
Seen in TRL 1.9.0 and 1.20.0. Run: python trl_grpo_bnpo_weighting.py   (exits 1 if it shows)
"""

import sys

from library_job import on_ranks
from library_trl import error, grpo_gradient

LENGTHS = [(2, 3), (5, 12)]
on_two = on_ranks(lambda: grpo_gradient(LENGTHS, batch=2, loss_type="bnpo"))
in_two = grpo_gradient(LENGTHS, batch=2, passes=2, loss_type="bnpo")
whole = grpo_gradient(LENGTHS, batch=4, loss_type="bnpo")
errors = error(on_two, whole), error(in_two, whole)
print("the gradient's distance from that of one batch: {:.1%} on 2 devices, {:.1%} in 2 passes".format(*errors))
sys.exit(int(max(errors) > 1e-3))
