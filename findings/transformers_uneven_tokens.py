"""`Trainer` gives each batch's mean the same weight, so a token counts for more in a batch that has few of them.

Over accumulation steps: seen in transformers 4.45.2, not in 4.46.3. Over devices: up to 4.51.3, not in 4.55.4.
Run: python transformers_uneven_tokens.py   (exits 1 if the defect shows)
"""

import sys

import torch
from library_job import on_ranks
from library_trainer import SIZES, first_update
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
model, tokens = LlamaForCausalLM(LlamaConfig(**SIZES)), torch.randint(32, (12,)).tolist()
rows = [{"input_ids": tokens, "labels": [-100] * masked + tokens[masked:]} for masked in (1, 10)]
_, on_two = on_ranks(lambda: first_update(model, rows, per_device_train_batch_size=1))
_, in_two = first_update(model, rows, per_device_train_batch_size=1, gradient_accumulation_steps=2)
print(f"the gradient's relative error, seen: {in_two:.3f} in 2 passes, {on_two:.3f} on 2 devices; due: 0")
sys.exit(int(max(on_two, in_two) > 1e-3))
