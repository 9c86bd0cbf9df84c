"""Walks a cell's training plays beside the oracle, giving each moment at which something is expected."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar

from kvproof.checks.judges import data
from kvproof.checks.judges.compare import Array
from kvproof.checks.judges.holdings import Holdings
from kvproof.checks.judges.observations import CutShort, evidence
from kvproof.guest.layout import Layout
from kvproof.guest.protocol import observations
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.observations import Quantity
from kvproof.model.errors import CannotTell
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.record import Series
from kvproof.model.scenario import Play
from kvproof.oracle.error_bounds import Ball
from kvproof.oracle.training import Checkpoints, Model, Mutation, Update

T = TypeVar("T")


@dataclass(frozen=True)
class Moment:
    """One observed step or, with no `updates`, the start of an operation that is judged as a whole."""

    play: int
    operation: int
    step: int
    scenario: ops.TrainingScenario
    history: History
    layout: Layout
    devices: int  # of each rank
    updates: Sequence[Update] = ()  # for each rank
    quantities: Sequence[str] = ()
    metric: Ball | None = None
    first_update: Update | None = None  # of a fit, as if it began with sample 0
    _holdings: dict[str, Holdings] = field(default_factory=dict, init=False)

    @property
    def ranks(self) -> int:
        return self.layout.devices // self.devices

    @property
    def key(self) -> tuple[int, int, int]:
        return self.play, self.operation, self.step

    def actual(self, quantity: Quantity[T], rank: int) -> T:
        return evidence(self.history, Place(self.operation, self.step, rank, quantity))

    def by_device(self, quantity: Quantity[list[T]]) -> list[T]:
        return [arrays for rank in range(self.ranks) for arrays in self.actual(quantity, rank)]

    def holdings(self, quantity: str) -> Holdings:
        if quantity not in self._holdings:
            self._holdings[quantity] = Holdings(self.by_device(observations.arrays(quantity)), self.layout)
        return self._holdings[quantity]

    def arrays(self, quantity: str) -> list[dict[str, Array]]:
        """Return the whole arrays as each device has them."""
        return self.holdings(quantity).views


def _steps(model: Model, operation: ops.TrainingOperation, windows: Sequence[ops.Window]) -> Iterator[list[Update]]:
    match operation:
        case ops.Train(refused=""):
            full = max(map(len, operation.windows), default=1)
            yield from (model.step(window, full) for window in operation.windows)
        case ops.Fit():
            yield from (model.step(window, operation.accumulation) for window in windows)
        case ops.RunOut():
            for batches in zip_longest(*operation.batches, fillvalue=ops.Batch(())):
                model.step((batches,), 1)
            yield model.standing()
        case ops.StepAgain():
            yield model.standing()
        case _:
            model.change(operation)


def moments(
    plays: Sequence[Play], histories: Sequence[History], offer: Capabilities, mutation: Mutation
) -> Iterator[Moment]:
    checkpoints: Checkpoints = {}
    for number, (play, history) in enumerate(zip(plays, histories, strict=False)):
        scenario = play.scenario
        assert isinstance(scenario, ops.TrainingScenario)
        own = offer.of(play.kvstore)
        (ranks, devices), layout = own.processes(play.devices, play.workers), own.layout(play.devices, play.workers)
        model = Model(scenario, own, layout, devices, checkpoints, mutation)
        if scenario.refused:
            continue
        for index, operation in enumerate(scenario.operations):
            metric, windows = None, []
            if isinstance(operation, ops.Evaluate):
                padding = -operation.samples % layout.replicas if offer.conventions.metrics == "padded" else 0
                metric = model.mean_loss([each % operation.samples for each in range(operation.samples + padding)])
            first = None
            if isinstance(operation, ops.Fit | ops.Refit):
                first = copy.deepcopy(model).step(((ops.Batch((0,)),) * layout.replicas,), 1)[0]
            yield Moment(number, index, -1, scenario, history, layout, devices, metric=metric, first_update=first)
            if isinstance(operation, ops.Fit):
                epochs = data.served(history, index, operation, ranks, layout.replicas)
                windows = [window for epoch in epochs for window in data.windows(epoch, operation.accumulation)]
            quantities = scenario.observe if isinstance(operation, ops.Train | ops.Fit) else ("weights",)
            for step, updates in enumerate(_steps(model, operation, windows)):
                if not isinstance(operation, ops.Fit) or operation.judged == "updates":
                    yield (
                        moment := Moment(number, index, step, scenario, history, layout, devices, updates, quantities)
                    )
                    if scenario.network and "weights" in quantities:
                        model.go_on_from(moment.arrays("weights")[0])


Point = tuple[int, float | None, float]  # a step's number, then the actual and the expected value


def series_through(
    wrong: Moment, walk: Iterator[Moment], quantity: str, label: str, point: Callable[[Moment], Point | None]
) -> Series | None:
    """Return the observed steps of the run that led through `wrong`, under the numbers that findings give them.

    A restart takes step numbers again. The steps that it undid before `wrong` are left out, and one after `wrong`
    ends the series.
    """
    points: list[Point] = []
    try:
        for moment in walk:
            if moment.play != wrong.play or quantity not in moment.quantities or (new := point(moment)) is None:
                continue
            if moment.key > wrong.key and points and new[0] <= points[-1][0]:
                break
            points = [*(each for each in points if each[0] < new[0]), new]
    except (CutShort, CannotTell):
        pass  # the series ends where the evidence does
    if len(points) < 2:
        return None
    return Series(label, [each[0] for each in points], [each[1] for each in points], [each[2] for each in points])
