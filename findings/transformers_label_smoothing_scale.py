"""With `label_smoothing_factor`, `Trainer` multiplies a causal model's gradient by the accumulation steps.

The smoother returns a batch's own mean, where Trainer expects a share of the window's.
Seen in transformers 4.46.3 to 4.55.4, not in 4.45.2 or 5.27.1.
Run: python transformers_label_smoothing_scale.py   (exits 1 if the defect shows)
"""

import sys

import torch
from library_trainer import SIZES, first_update
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(**SIZES))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (3, 6)).tolist()]
options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
scale, _ = first_update(model, rows, label_smoothing_factor=1e-6, **options)  # too little to change the loss
print(f"the gradient's scale in 3 passes, seen: {scale:.3f}; due: 1")
sys.exit(int(abs(scale - 1) > 1e-3))
