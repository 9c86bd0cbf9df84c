"""`torch.distributed.checkpoint`, whose files another layout can load."""

from __future__ import annotations

from typing import Any

import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint import state_dict

from kvproof.guest.drivers.torch import loop


class Checkpointed(loop.Loop):
    def saved_module(self) -> Any:
        return self.wrapped

    def _options(self) -> Any:
        """Stages' optimizers have other parameters in groups of the same number, so theirs are stored by name."""
        by_name = self.setup.network is not None or self.world.layout.pipeline > 1
        return state_dict.StateDictOptions(flatten_optimizer_state_dict=by_name)

    def _state(self) -> dict[str, Any]:
        model, optimizer = state_dict.get_state_dict(self.saved_module(), self.optimizer, options=self._options())
        return {"model": model, "optimizer": optimizer, **self.extras()}

    def save(self, path: str) -> None:
        checkpoint.save(self._state(), checkpoint_id=path)

    def load(self, path: str) -> None:
        state = self._state()
        checkpoint.load(state, checkpoint_id=path)
        saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        state_dict.set_state_dict(self.saved_module(), self.optimizer, **saved, options=self._options())
