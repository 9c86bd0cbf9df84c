"""`Trainer` adds up the passes of a window, and does not average them, for a model that returns its own mean loss.

Seen in transformers 4.46.3, not in 4.45.2 or 4.51.3. Run: python transformers_passes_summed.py   (exits 1 if it shows)
"""

import sys

from library_trainer import Unit, applied_gradients

(gradient,) = applied_gradients(Unit(), [{"labels": 1.0}] * 32, gradient_accumulation_steps=4, max_steps=1)
print(f"the gradient in 4 passes, seen: {gradient.item()}; due: 1.0")
sys.exit(int(gradient.item() != 1))
