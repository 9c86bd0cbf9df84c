"""`DPOTrainer`'s `sft` loss is a mean over the tokens of each batch, and then over the batches.

So a token's weight depends on how the pairs are split among devices and accumulation steps. `SFTTrainer`'s does not.
Seen in TRL 1.9.0 and 1.20.0. Run: python trl_dpo_sft_weighting.py   (exits 1 if it shows)
"""

import sys

from library_job import on_ranks
from library_trl import dpo_gradient, error

on_two = on_ranks(lambda: dpo_gradient(batch=1, loss_type="sft"))
in_two = dpo_gradient(batch=1, passes=2, loss_type="sft")
whole = dpo_gradient(batch=2, loss_type="sft")
errors = error(on_two, whole), error(in_two, whole)
print("the gradient's distance from that of one batch: {:.1%} on 2 devices, {:.1%} in 2 passes".format(*errors))
sys.exit(int(max(errors) > 1e-3))
