"""On several devices, `Trainer` shuffles a training loader that was made with `shuffle=False`.

Seen in lightning 2.6.6. Run: python lightning_shuffles_ordered_data.py   (exits 1 if the defect shows)
"""

import sys

import lightning
import torch
from library_job import on_ranks


class Listener(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.served = torch.nn.Linear(1, 1), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.served.append(batch.item())
        return self.layer(batch.float()).sum()


def train():
    module, loader = Listener(), torch.utils.data.DataLoader(range(16), shuffle=False)
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(module, loader)
    return module.served


served = on_ranks(train)
print(f"rank 0's samples, seen: {served}; due: in rising order")
sys.exit(int(served != sorted(served)))
