"""Two small language models in numpy, trained by a kvref Trainer: an embedding, then a linear layer and a softmax."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

import kvref
from kvproof.guest import Stock
from kvproof.guest.drivers.reference.trainer import over_workers
from kvproof.guest.drivers.reference.values import card_of

if TYPE_CHECKING:
    from kvproof.guest.protocol.scenarios import Row
    from kvproof.guest.recipes import Array

_WIDTH = 8
_RATE = 1024.0  # the gradient is read off the step, and a long step loses few of its bits


class ReferenceStock(Stock):
    def _start(self, dtype: str) -> dict[str, Array]:
        rng, vocabulary = np.random.RandomState(self.scenario.seed % 2**32), self.scenario.vocabulary
        classes = vocabulary if self.scenario.model == "causal" else 2
        shapes = {"embedding": (vocabulary, _WIDTH), "head": (_WIDTH, classes)}
        return {name: rng.normal(0, 0.5, shape).astype("float32").astype(dtype) for name, shape in shapes.items()}

    def _items(self, rows: Sequence[Row]) -> list[tuple[Sequence[int], int]]:
        """Return each thing to be predicted, as the tokens that are given and the answer."""
        if self.scenario.model == "classifier":
            return [(row.tokens, row.label) for row in rows]
        return [(row.tokens[:at], row.tokens[at]) for row in rows for at in range(max(1, row.first), row.end)]

    def _summed(self, weights: Mapping[str, Array], rows: Sequence[Row]) -> tuple[dict[str, Array], float, int]:
        items, dtype = self._items(rows), weights["head"].dtype
        bags = np.array(
            [np.bincount(given, minlength=self.scenario.vocabulary) / len(given) for given, _ in items], dtype
        )
        answers = np.eye(weights["head"].shape[1], dtype=dtype)[[answer for _, answer in items]]
        hidden = bags @ weights["embedding"]
        odds = np.exp(hidden @ weights["head"])
        chances = odds / odds.sum(axis=1, keepdims=True)
        errors = chances - answers
        gradients = {"embedding": bags.T @ (errors @ weights["head"].T), "head": hidden.T @ errors}
        return gradients, float(-(answers * np.log(chances)).sum()), len(items)

    def update(self) -> tuple[dict[str, Array], float]:
        start, devices = self._start("float32"), kvref.devices(self.world.devices)
        parameters = {name: kvref.Parameter(name, value, devices, grad_req="add") for name, value in start.items()}
        self._cards = [card_of(each) for each in parameters["head"].list_data()]
        loss, items = 0.0, 0
        with kvref.Trainer(parameters, "sgd", {"learning_rate": _RATE}, self.world.kvstore) as trainer:
            for batches in self.scenario.rows:
                for device, rows in zip(devices, batches[self.world.rank * len(devices) :]):
                    gradients, own_loss, own_items = self._summed(start, rows)
                    loss, items = loss + own_loss, items + own_items
                    for name, gradient in gradients.items():
                        parameters[name].set_grad(gradient, device)
            loss, total = over_workers(self.world, [loss, items])
            trainer.step(total)
            after = {name: kvref.to_numpy(each.data(devices[0])) for name, each in parameters.items()}
        return {name: (start[name] - after[name]) / _RATE for name in start}, loss / total

    def gpus_used(self) -> list[int | None]:
        return self._cards

    def plain(self, dtype: str) -> tuple[dict[str, Array], float]:
        rows = [row for batches in self.scenario.rows for batch in batches for row in batch]
        gradients, loss, items = self._summed(self._start(dtype), rows)
        return {name: gradient / items for name, gradient in gradients.items()}, loss / items
