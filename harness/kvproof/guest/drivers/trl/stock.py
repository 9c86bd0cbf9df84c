"""One pass over a scenario's rows: by TRL's trainer, and by the plain loop."""

from __future__ import annotations

import tempfile
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvproof.guest import Stock
from kvproof.guest.drivers.torch.model import card_of
from kvproof.guest.drivers.transformers.stock import gradients_of
from kvproof.guest.drivers.trl.losses import whole_loss
from kvproof.guest.drivers.trl.model import make_policy
from kvproof.guest.drivers.trl.trainers import make_trainer

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array


class TrlStock(Stock):
    def update(self) -> tuple[dict[str, Array], float]:
        """Where one generation feeds several updates, which leave the weights as they are, give their mean."""
        with tempfile.TemporaryDirectory(dir=self.world.folder) as folder:
            trainer = make_trainer(self.world, self.scenario, folder)
            model, updates = trainer.model, []
            trainer.create_optimizer().register_step_pre_hook(lambda *_: updates.append(gradients_of(model)))
            loss = trainer.train().training_loss
        self._card = card_of(model.device)
        return {name: np.mean([each[name] for each in updates], axis=0) for name in updates[0]}, loss

    def gpus_used(self) -> list[int | None]:
        return [self._card]

    def plain(self, dtype: str) -> tuple[dict[str, Array], float]:
        model = make_policy(self.scenario).to(getattr(torch, dtype))
        loss = whole_loss(model, self.scenario)
        loss.backward()
        return gradients_of(model), float(loss.detach())
