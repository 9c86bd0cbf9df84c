"""Lightning, with BatchNorm, validation and a schedule stepped at every batch."""

import lightning
import torch
from torch import nn


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, 14), nn.BatchNorm1d(14), nn.ELU(), nn.Dropout(0.1), nn.Linear(14, 7))

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.body(batch), batch.roll(1, 1))

    def validation_step(self, batch, index):
        self.log("held_out", self.training_step(batch, index), sync_dist=True)

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(adam, 0.01, total_steps=self.trainer.estimated_stepping_batches)
        return [adam], [{"scheduler": cycle, "interval": "step"}]


lightning.seed_everything(2)
training, validation = (torch.utils.data.DataLoader(torch.randn(n, 7), 8, shuffle=n > 50) for n in (192, 32))
trainer = lightning.Trainer(max_epochs=3, accelerator="gpu", devices=8, strategy="ddp", gradient_clip_val=0.3)
trainer.fit(Regressor(), training, validation)
