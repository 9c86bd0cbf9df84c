"""The short accumulation window at the end of an epoch is divided by the full window's length, so it counts for less.

Seen in lightning 2.6.6, on any number of devices. Run: python lightning_short_window.py   (exits 1 if it shows)
"""

import sys

import lightning
import torch

gradients = []


class Unit(lightning.LightningModule):
    """The mean loss has a gradient of 1."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        return (self.weight * batch).mean()

    def on_before_optimizer_step(self, optimizer):
        gradients.append(self.weight.grad.item())


trainer = lightning.Trainer(accelerator="cpu", accumulate_grad_batches=4, max_epochs=1, barebones=True)
trainer.fit(Unit(), torch.utils.data.DataLoader(torch.ones(10)))
print(f"gradients seen: {gradients}; due: [1.0, 1.0, 1.0]")
sys.exit(int(gradients != [1, 1, 1]))
