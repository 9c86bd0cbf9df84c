"""Walks a cell's training plays beside the oracle, giving each moment at which something is expected."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from kvproof.checks.judges import data
from kvproof.checks.judges.observations import CutShort, evidence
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
    ranks: int
    devices: int  # of each rank
    updates: Sequence[Update] = ()  # for each rank
    quantities: Sequence[str] = ()
    metric: Ball | None = None
    first_update: Update | None = None  # of a fit, as if it began with sample 0

    @property
    def key(self) -> tuple[int, int, int]:
        return self.play, self.operation, self.step

    def actual(self, quantity: Quantity[T], rank: int) -> T:
        return evidence(self.history, Place(self.operation, self.step, rank, quantity))

    def by_replica(self, quantity: Quantity[list[T]]) -> list[T]:
        return [arrays for rank in range(self.ranks) for arrays in self.actual(quantity, rank)]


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
        ranks, devices = offer.layout(play.devices, play.workers)
        model = Model(scenario, offer, ranks, devices, checkpoints, mutation)
        if scenario.refused:
            continue
        for index, operation in enumerate(scenario.operations):
            metric, windows = None, []
            if isinstance(operation, ops.Evaluate):
                padding = -operation.samples % (ranks * devices) if offer.conventions.metrics == "padded" else 0
                metric = model.mean_loss([each % operation.samples for each in range(operation.samples + padding)])
            first = None
            if isinstance(operation, ops.Fit | ops.Refit):
                first = copy.deepcopy(model).step(((ops.Batch((0,)),) * (ranks * devices),), 1)[0]
            yield Moment(number, index, -1, scenario, history, ranks, devices, metric=metric, first_update=first)
            if isinstance(operation, ops.Fit):
                epochs = data.served(history, index, operation, ranks, ranks * devices)
                windows = [window for epoch in epochs for window in data.windows(epoch, operation.accumulation)]
            quantities = scenario.observe if isinstance(operation, ops.Train | ops.Fit) else ("weights",)
            for step, updates in enumerate(_steps(model, operation, windows)):
                if not isinstance(operation, ops.Fit) or operation.judged == "updates":
                    yield Moment(number, index, step, scenario, history, ranks, devices, updates, quantities)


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
