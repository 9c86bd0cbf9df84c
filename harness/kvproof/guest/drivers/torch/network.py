"""A scenario's network as torch modules, and its losses by torch's own functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn import functional

from kvproof.guest import Setup
from kvproof.guest.drivers.torch.model import Weights, to_tensor
from kvproof.guest.protocol.training_scenario import IGNORED, NORM_EPSILON

if TYPE_CHECKING:
    from kvproof.guest.protocol.training_scenario import Layer


class Gain(nn.Module):
    def forward(self, x: Any) -> Any:
        return x * self.weight


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.column, self.row = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Any) -> Any:
        return x + self.row(functional.relu(self.column(x)))


class Experts(nn.Module):
    def forward(self, x: Any, routes: Any) -> Any:
        return x + (self.weight[routes] @ x.unsqueeze(-1)).squeeze(-1)


class Counter(nn.Module):
    def forward(self, x: Any) -> Any:
        if self.training:
            self.weight += len(x)
        return x.clone()


def _module(layer: Layer, shape: Sequence[int], padding: int | None) -> Any:
    """Return a layer's module, whose weights are yet to be set."""
    if layer.form == "embedding":
        return nn.Embedding(*shape, padding_idx=padding)
    if layer.form == "head":
        return nn.Linear(shape[1], shape[0], bias=False)
    if layer.form == "norm":
        return nn.RMSNorm(shape, eps=NORM_EPSILON)
    if layer.form == "layer_norm":
        return nn.LayerNorm(shape, eps=NORM_EPSILON)
    if layer.form == "mlp":
        return Mlp(shape[1], shape[0])
    return {"gain": Gain, "experts": Experts, "counter": Counter}[layer.form]()


def loss(form: str, outputs: Any, texts: Mapping[str, Any], reduction: str = "sum") -> Any:
    """Return the sum, or the mean, of the positions' losses."""
    vocabulary, targets = outputs.shape[-1], texts["targets"].to(outputs.dtype)
    if form == "cross_entropy":
        labels = texts["labels"].flatten()
        return functional.cross_entropy(outputs.flatten(0, 1), labels, ignore_index=IGNORED, reduction=reduction)
    if form in ("mse", "huber"):
        found = getattr(functional, f"{form}_loss")(outputs, targets, reduction=reduction)
        return found / vocabulary if reduction == "sum" else found
    terms = ((functional.log_softmax(outputs, -1) if form == "log_softmax" else outputs) * targets).sum(-1)
    return terms.sum() if reduction == "sum" else terms.mean()


class Network(Weights):
    """The whole network, on the CPU. It returns the summed loss."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        assert setup.network is not None
        self.spec = setup.network
        parameters = {each.name: each for each in setup.parameters}
        self.layers = nn.ModuleList(
            _module(each, parameters[each.weights[0]].start.shape, self.spec.padding) for each in self.spec.layers
        )
        for layer, module in zip(self.spec.layers, self.layers):
            parts = (module.column, module.row) if layer.form == "mlp" else (module,)
            places = [(part, key) for part in parts for key in ("weight", "bias")]
            self.places.update(zip(layer.weights, places))
        for name, (module, key) in self.places.items():
            each = parameters[name]
            if each.tied_to:
                setattr(module, key, getattr(*self.places[each.tied_to]))
            elif each.role == "buffer":
                module.register_buffer(key, to_tensor(setup.starts[0][name], setup.dtype))
            else:
                setattr(module, key, nn.Parameter(to_tensor(setup.starts[0][name], setup.dtype), each.role != "frozen"))

    def entry(self, batch: Mapping[str, Any]) -> Any:
        return batch["texts"]["tokens"]

    def through(self, number: int, x: Any, batch: Mapping[str, Any]) -> Any:
        routed = self.spec.layers[number].form == "experts"
        return self.layers[number](x, batch["texts"]["routes"]) if routed else self.layers[number](x)

    def share(self, x: Any, batch: Mapping[str, Any]) -> Any:
        """It goes by torch's mean, which has more ways to go wrong than its sum."""
        texts = dict(batch["texts"])
        count = (texts["labels"] != IGNORED).sum()
        if hasattr(count, "full_tensor"):
            count = count.full_tensor()
        elif hasattr(x, "device_mesh"):  # its vocabulary is split
            texts["targets"] = type(x).from_local(texts["targets"], x.device_mesh)
        return loss(self.spec.loss, x, texts, "mean") * int(count)

    def outputs(self, texts: Mapping[str, Any]) -> Any:
        x = texts["tokens"]
        for number in range(len(self.layers)):
            x = self.through(number, x, {"texts": texts})
        return x

    def forward(self, texts: Mapping[str, Any]) -> Any:
        return loss(self.spec.loss, self.outputs(texts), texts)
