"""Writes scenarios for a network, which devices can split within a layer and between layers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvproof.checks.check import CheckContext
from kvproof.checks.training_plan import OPTIMIZERS, TrainingPlan, on_worker
from kvproof.guest.layout import Layout
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec, Optimizer, Shape
from kvproof.guest.recipes import mix
from kvproof.oracle.training import Model, Mutation

_RATE = 2.0**-7  # a step changes a weight by a few percent


def splits_a_network(context: CheckContext) -> bool:
    return context.offers("network") and context.offer.splits_layers


def gentle(optimizer: Optimizer) -> Optimizer:
    """Fit an optimizer to a network. A large epsilon keeps a gradient near 0, which may round, from deciding a step."""
    options = optimizer.options | {"learning_rate": _RATE}
    options |= {name: 0.25 for name in ("epsilon", "eps") if name in options}
    return Optimizer(optimizer.name, options, optimizer.schedule and replace(optimizer.schedule, base=_RATE))


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 8
    width: int = 4
    hidden: int = 8
    length: int = 4
    experts: int = 4

    def multiples_of(self, devices: int) -> "Sizes":
        return Sizes(**{name: -(-size // devices) * devices for name, size in vars(self).items()})


class NetworkPlan(TrainingPlan):
    """Weights start as small multiples of a half, so that the first step rounds nothing."""

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        layout = context.layout
        self.sizes = Sizes().multiples_of(layout.tensor * layout.expert)
        self.forms = ["gain", "mlp", "experts" if context.offers("experts") else "gain", "gain"]
        self.forms += ["gain"] * (2 * layout.pipeline - 2 - len(self.forms))  # two layers to a stage, at least

    def _drawn(self, name: str, shape: Shape, low: int = -1, high: int = 1, scale: float = 0.5) -> ops.Parameter:
        return ops.Parameter(name, ArraySpec(shape, mix(self.context.seed, name), low, high, scale))

    def _layer(self, form: str, name: str, unit: float) -> tuple[list[ops.Parameter], float]:
        """Return a layer's weights, and the power of two of which its outputs are multiples, if its inputs are."""
        sizes = self.sizes
        if form == "mlp":
            return [
                self._drawn(f"{name}.column", (sizes.hidden, sizes.width)),
                self._drawn(f"{name}.column_bias", (sizes.hidden,), 1, 1, unit / 4),  # so no ReLU's input is 0
                self._drawn(f"{name}.row", (sizes.width, sizes.hidden)),
                self._drawn(f"{name}.row_bias", (sizes.width,), 1, 2),
            ], unit / 8
        if form == "counter":
            return [ops.Parameter(name, ArraySpec((1,)), role="buffer")], unit
        if form == "experts":
            return [self._drawn(name, (sizes.experts, sizes.width, sizes.width))], unit / 2
        if form == "layer_norm":
            gain, unit = self._layer("norm", f"{name}.gain", unit)
            return [*gain, self._drawn(f"{name}.bias", (sizes.width,), 1, 2)], unit
        if form in ("gain", "norm"):
            return [self._drawn(name, (sizes.width,), 1, 2, 1.0 if unit < 0.25 else 0.5)], unit / (1 + (unit >= 0.25))
        return [self._drawn(name, (sizes.vocabulary, sizes.width), -2, 2, 1.0)], unit

    def model(self, *, tied: bool, frozen: Collection[str]) -> tuple[list[ops.Layer], list[ops.Parameter]]:
        """A layer is named by its place and form, as `2.mlp`. `frozen` names weights or whole layers.

        The form `again` is a gain that shares the weight of the gain before it.
        """
        parameters: list[ops.Parameter] = []
        layers, unit = [], 1.0
        for number, form in enumerate(["embedding", *self.forms, "head"]):
            if form == "again":
                form, weights = "gain", [replace(parameters[-1], name=f"{number}.gain", tied_to=parameters[-1].name)]
                unit *= weights[0].start.scale
            else:
                weights, unit = self._layer(form, f"{number}.{form}", unit)
            layers.append(ops.Layer(form, tuple(each.name for each in weights)))  # type: ignore[arg-type]
            parameters += [
                replace(each, role="frozen") if {each.name, f"{number}.{form}"} & set(frozen) else each
                for each in weights
            ]
        if tied:
            parameters[-1] = replace(parameters[0], name=parameters[-1].name, tied_to=parameters[0].name)
        return layers, parameters

    def network(
        self,
        optimizer: str | Optimizer = "momentum",
        *operations: ops.TrainingOperation,
        tied: bool = False,
        frozen: Collection[str] = (),
        loss: Any = "linear",
        ignores: bool = False,
        routes: int = 0,
        padding: int | None = None,
        also: Sequence[ops.Quantity] = ("gradients",),
        **options: Any,
    ) -> ops.TrainingScenario:
        """By default the last expert gets no tokens."""
        layers, parameters = self.model(tied=tied, frozen=frozen)
        routes = routes or self.sizes.experts - 1
        return self.scenario(
            gentle(OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer),
            *(operations or (self.train(2, size=1),)),
            site=on_worker(self.context),
            parameters=parameters,
            also=also,
            network=ops.Network(tuple(layers), self.sizes.length, loss, ignores, routes, padding),
            **options,
        )

    def clipped(self, scenario: ops.TrainingScenario) -> ops.TrainingScenario:
        """Set the limit to about an eighth of the first gradient's norm."""
        window = next(each for each in scenario.operations if isinstance(each, ops.Train)).windows[0]
        oracle = Model(scenario, self.context.offer, Layout(data=self.context.replicas), 1, {}, Mutation())
        norm = np.sqrt(
            sum(np.square(each.mid).sum() for each in oracle.step(window, len(window))[0].gradients.values())
        )
        return replace(scenario, clip_norm=float(2.0 ** np.round(np.log2(max(norm, 1e-3)) - 3)))
