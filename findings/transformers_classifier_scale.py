"""`Trainer` multiplies a stock BERT classifier's gradient by the number of devices and by the accumulation steps.

The model accepts `**kwargs`, so Trainer expects it to divide by the whole batch's count; it returns its own mean.
Seen in transformers 5.27.1, not in 4.55.4. Run: python transformers_classifier_scale.py   (exits 1 if it shows)
"""

import sys

import torch
from library_job import on_ranks
from library_trainer import SIZES, first_update
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
model = BertForSequenceClassification(BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **SIZES))
rows = [{"input_ids": torch.randint(32, (6,)).tolist(), "labels": int(number < 2)} for number in range(12)]
on_two, _ = on_ranks(lambda: first_update(model, rows, per_device_train_batch_size=6))
in_three, _ = first_update(model, rows, per_device_train_batch_size=4, gradient_accumulation_steps=3)
print(f"the gradient's scale, seen: {on_two:.3f} on 2 devices, {in_three:.3f} in 3 passes on one; due: 1")
sys.exit(int(max(abs(on_two - 1), abs(in_three - 1)) > 1e-3))
