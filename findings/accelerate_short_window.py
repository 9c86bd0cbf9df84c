"""The short accumulation window at the end of a loader is divided by the full window's length, so it counts for less.

Seen in accelerate 1.16.0, on any number of devices. Run: python accelerate_short_window.py   (exits 1 if it shows)
"""

import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
layer = torch.nn.Linear(1, 1, bias=False)  # on an input of 1, the mean loss has a gradient of 1
optimizer, gradients = torch.optim.SGD(layer.parameters()), []
optimizer.register_step_pre_hook(lambda *_: gradients.append(layer.weight.grad.item()))
model, optimizer, loader = accelerator.prepare(layer, optimizer, torch.utils.data.DataLoader(torch.ones(10, 1)))
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).mean())
        optimizer.step()
        optimizer.zero_grad()
print(f"gradients seen: {gradients}; due: [1.0, 1.0, 1.0]")
sys.exit(int(gradients != [1, 1, 1]))
