"""`GRPOTrainer` multiplies the `dapo` gradient by `gradient_accumulation_steps / steps_per_generation`.

Both generations here hold 10 tokens, so their weighting plays no part.
Seen in TRL 1.9.0, not in 1.20.0. Run: python trl_grpo_generation_scale.py   (exits 1 if it shows)
"""

import math
import sys

from library_trl import grpo_gradient

LENGTHS = [(2, 8), (4, 6)]
seen = grpo_gradient(LENGTHS, batch=2, passes=2, loss_type="dapo", steps_per_generation=1)
scale = math.hypot(*seen) / math.hypot(*grpo_gradient(LENGTHS, batch=4, loss_type="dapo"))
print(f"the gradient's scale, seen: {scale:.3f}; due: 1")
sys.exit(int(abs(scale - 1) > 1e-3))
