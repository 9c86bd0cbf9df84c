"""On one device, a seeded run that resumes from a checkpoint shuffles its next epoch as it did its first.

A checkpoint holds no random state. On several devices the order follows the epoch's number, and is right.
Seen in lightning 2.6.6. Run: python lightning_resume_repeats_order.py   (exits 1 if the defect shows)
"""

import sys
import tempfile

import lightning
import torch


class Listener(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.served = torch.nn.Linear(1, 1), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.served.append(batch.item())
        return self.layer(batch.float()).sum()


def train(epochs, checkpoint=None):
    lightning.seed_everything(0)
    module, trainer = Listener(), lightning.Trainer(accelerator="cpu", devices=1, max_epochs=epochs, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(range(8), shuffle=True), ckpt_path=checkpoint)
    return module.served, trainer


with tempfile.TemporaryDirectory() as folder:
    first, trainer = train(1)
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    seen, due = train(2, f"{folder}/last.ckpt")[0], train(2)[0][8:]
print(f"the second epoch after resuming, seen: {seen}; due: {due}; the first epoch was: {first}")
sys.exit(int(seen != due))
