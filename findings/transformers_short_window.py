"""`Trainer` plans too few updates when an epoch ends on a short accumulation window, and underscales that window.

Both are seen in transformers 4.51.3, and the first from 4.45.2 on; neither in 4.55.4.
Run: python transformers_short_window.py   (exits 1 if the defect shows)
"""

import sys

from library_trainer import Unit, applied_gradients

options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 2}
seen, due = [each.item() for each in applied_gradients(Unit(), [{"labels": 1.0}] * 20, **options)], [1.0] * 6
print(f"gradients in two epochs of 10 batches, seen: {seen}; due: {due}")
sys.exit(int(seen != due))
