"""Scenarios of every kind. The two large kinds have files of their own."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from kvproof.guest.protocol.operations import BaseScenario, Subscriptable
from kvproof.guest.protocol.store_scenario import StoreScenario
from kvproof.guest.protocol.training_scenario import TrainingScenario

if sys.version_info >= (3, 10):
    from typing import Literal

    from kvproof.guest.protocol.operations import Count, Index


@dataclass(frozen=True)
class Row(Subscriptable):
    """One text for a stock model. The classifier is asked for `label`; the causal model, for tokens[first:end]."""

    tokens: Sequence[Index]
    label: Index = 0
    first: Index = 0
    end: Index = 0


@dataclass(frozen=True)
class StockScenario(BaseScenario, Subscriptable):
    """One update of one of the framework's own models. `rows` is indexed by micro-batch, then by replica."""

    kind = "stock"
    model: Literal["classifier", "causal"]
    rows: Sequence[Sequence[Sequence[Row]]]
    seed: Index = 0
    vocabulary: Count = 32
    observe: Sequence[Literal["gradients", "loss"]] = ("gradients",)
    architecture: str = ""  # one that the driver declares, in place of its usual model of this kind

    def __post_init__(self) -> None:
        BaseScenario.__post_init__(self)
        Subscriptable.__post_init__(self)


@dataclass(frozen=True)
class LifecycleScenario(BaseScenario):
    """Calls of the driver's entry points by name, or of "leave", in processes that have not joined yet."""

    kind = "lifecycle"
    calls: Sequence[str]


@dataclass(frozen=True)
class SettingScenario(BaseScenario):
    """The value of one setting that was left unset, on the single-device path and in this world."""

    kind = "setting"
    name: str


if sys.version_info >= (3, 10):
    Scenario = StoreScenario | TrainingScenario | StockScenario | LifecycleScenario | SettingScenario
