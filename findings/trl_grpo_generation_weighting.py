"""Where an update takes several generations, `GRPOTrainer`'s `dapo` loss gives each the same weight.

The documentation has it divide by the tokens of the whole accumulated batch. It divides by those of each generation.
Seen in TRL 1.9.0 and 1.20.0. Run: python trl_grpo_generation_weighting.py   (exits 1 if it shows)
"""

import sys

from library_trl import error, grpo_gradient

LENGTHS = [(2, 3), (5, 12)]
seen = grpo_gradient(LENGTHS, batch=2, passes=2, loss_type="dapo", steps_per_generation=1)
distance = error(seen, grpo_gradient(LENGTHS, batch=4, loss_type="dapo"))
print(f"the gradient's distance from that of one batch: {distance:.1%} with 2 generations of 5 and 17 tokens")
sys.exit(int(distance > 1e-3))
