"""A scenario's model as a `paddle.nn.Layer`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from kvproof.guest import Batch, Setup

if TYPE_CHECKING:
    from kvproof.guest.protocol.training_scenario import Parameter
    from kvproof.guest.recipes import Array


def _attributes(setup: Setup, parameter: Parameter) -> Any:
    decay = setup.optimizer.options.get("wd", 0.0) * parameter.wd_mult
    return paddle.ParamAttr(
        learning_rate=parameter.lr_mult,
        regularizer=None if parameter.wd_mult == 1 else paddle.regularizer.L2Decay(decay),
        trainable=parameter.role != "frozen",
    )


class Model(paddle.nn.Layer):
    """A sublayer for each of the scenario's parameters. It returns a batch's summed loss."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(dtype=setup.dtype)
        self.names = [each.name for each in setup.parameters]
        self.holders = paddle.nn.LayerList(paddle.nn.Layer() for _ in self.names)
        holders = dict(zip(self.names, self.holders))
        for each in setup.parameters:
            if each.tied_to:
                continue
            start = setup.starts[0][each.name].astype(setup.dtype)
            if each.role == "buffer":
                holders[each.name].register_buffer("weight", paddle.to_tensor(start))
            else:
                holders[each.name].weight = self.create_parameter(start.shape, _attributes(setup, each), setup.dtype)
                holders[each.name].weight.set_value(start)
        for each in setup.parameters:
            if each.tied_to:
                holders[each.name].weight = holders[each.tied_to].weight

    def tensors(self) -> dict[str, Any]:
        """Return each parameter and buffer by the scenario's name for it."""
        return {name: holder.weight for name, holder in zip(self.names, self.holders)}

    def forward(self, batch: Batch) -> Any:
        tensors = self.tensors()
        distances = [
            tensors[name] - paddle.to_tensor(targets, dtype=tensors[name].dtype)
            for name, targets in batch.targets.items()
        ]
        return 0.5 * sum(distance.square().sum() for distance in distances)


def card_of(tensor: Any) -> int | None:
    return int(tensor.place.gpu_device_id()) if tensor.place.is_gpu_place() else None


def to_numpy(tensor: Any) -> Array:
    """Return a copy."""
    return np.array((tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy())
