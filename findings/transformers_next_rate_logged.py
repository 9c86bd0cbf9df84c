"""`Trainer` logs, beside an update's loss, the learning rate of the next update.

Seen in transformers 4.45.2 and 4.46.3, not in 4.51.3.
Run: python transformers_next_rate_logged.py   (exits 1 if the defect shows)
"""

import sys

from library_trainer import Unit, trainer_for

trainer, used = trainer_for(Unit(), [{"labels": 1.0}] * 16, learning_rate=1.0, max_steps=2, logging_steps=1), []
trainer.create_optimizer().register_step_pre_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"]))
trainer.train()
logged = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
print(f"the logged rates, seen: {logged}; due: {used}")
sys.exit(int(logged != used))
