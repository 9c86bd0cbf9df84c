"""On several devices, the samples that pad the last batch reach `eval_loss`.

`Trainer` drops the padding only after it has given every sample of a batch that batch's mean loss.
Seen in transformers 4.45.2 to 5.27.1. Run: python transformers_eval_loss_padding.py   (exits 1 if the defect shows)
"""

import sys

from library_job import on_ranks
from library_trainer import Unit, trainer_for

rows = [{"labels": float(number)} for number in range(9)]
loss = on_ranks(lambda: trainer_for(Unit(), None, per_device_eval_batch_size=2).evaluate(rows)["eval_loss"])
print(f"the mean of the losses 0 to 8, seen: {loss:.3f}; due: 4")
sys.exit(int(abs(loss - 4) > 1e-3))
