"""Explains a wrong training step: it reruns the oracle with one mistake at a time, until one gives its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, islice

import numpy as np
from msgspec import structs

from kvproof.checks.judges.compare import Array, factor, lost_precision, mismatch, not_finite, world_sizes, wrong_tail
from kvproof.checks.judges.guesses import Guess, Scene, guesses, without
from kvproof.checks.judges.observations import CutShort
from kvproof.checks.judges.timeline import Moment, Point, moments, series_through
from kvproof.guest import recipes
from kvproof.guest.protocol import training_scenario as ops
from kvproof.model.errors import CannotTell
from kvproof.model.history import History
from kvproof.model.offer import Capabilities
from kvproof.model.record import Series
from kvproof.model.scenario import Play
from kvproof.oracle.error_bounds import Ball
from kvproof.oracle.training import Mutation

_MAX_ELEMENTS = 100_000  # past this, reruns cost more than the check
_FOLLOWED = 3  # steps. Of several mistakes that explain the first wrong one, the next ones pick the right one.
_EVENTS = {
    ops.SetWeights: "weights were assigned",
    ops.SetLearningRate: "the learning rate was set",
    ops.Save: "a checkpoint was saved",
    ops.Restart: "the trainer was built again",
}


def counts_padding(
    plays: Sequence[Play], histories: Sequence[History], offer: Capabilities, moment: Moment, actual: float
) -> bool:
    """Say whether an evaluation's loss is the mean over its samples and the repeats that even the replicas out."""
    padding = replace(offer, conventions=structs.replace(offer.conventions, metrics="padded"))
    padded = next(each.metric for each in moments(plays, histories, padding, Mutation()) if each.key == moment.key)
    return padded is not None and mismatch(actual, padded) is None


@dataclass(frozen=True)
class WrongArray:
    """The first array that was wrong: a parameter's weights or gradients, on one replica, at one moment."""

    plays: Sequence[Play]
    histories: Sequence[History]
    offer: Capabilities
    moment: Moment
    quantity: str
    replica: int
    name: str

    def _actual_and_expected(self, moment: Moment) -> tuple[Array | None, Ball | None]:
        actual = moment.arrays(self.quantity)[self.replica].get(self.name)
        return actual, getattr(moment.updates[self.replica // moment.devices], self.quantity).get(self.name)

    def _alone(self, scenario: ops.TrainingScenario) -> ops.TrainingScenario:
        """Leave out the parameters that have no bearing on this one. A clipped norm or a network couples them."""
        if scenario.clip_norm or scenario.network:
            return scenario
        owners = {each.name: each.tied_to or each.name for each in scenario.parameters}
        kept = tuple(each for each in scenario.parameters if owners[each.name] == owners.get(self.name))
        others = without(lambda each: isinstance(each, ops.SetWeights) and each.name != owners.get(self.name))
        return others(replace(scenario, parameters=kept))

    def _steps_explained(self, guess: Guess) -> int:
        """Count the steps, from the first wrong one on, that are as this mistake would make them."""
        plays = [replace(play, scenario=self._alone(guess.edit(play.scenario))) for play in self.plays]  # type: ignore[arg-type]
        offer = replace(self.offer, conventions=structs.replace(self.offer.conventions, **guess.conventions))
        later = dropwhile(
            lambda each: each.key != self.moment.key, moments(plays, self.histories, offer, guess.mutation)
        )
        observed = (each for each in later if self.quantity in each.quantities and each.play == self.moment.play)
        count = 0
        try:
            for actual, expected in map(self._actual_and_expected, islice(observed, _FOLLOWED)):
                if (
                    actual is None
                    or expected is None
                    or not np.isfinite(expected.radius).all()
                    or mismatch(actual, expected)
                ):
                    return count
                count += 1
        except (CannotTell, CutShort):
            return count
        return _FOLLOWED

    def _scene(self) -> Scene:
        moment = self.moment
        operation = moment.scenario.operations[moment.operation]
        windows = getattr(operation, "windows", ())
        passes = len(windows[moment.step]) if windows else getattr(operation, "accumulation", 1)
        sizes = world_sizes(moment.layout, self.plays[moment.play].workers)
        step = moment.updates[self.replica // moment.devices].number
        sizes["the micro-batch count"] = passes
        sizes["the number of pieces to a batch"] = self.offer.of(self.plays[moment.play].kvstore).batch_multiple
        samples = [sum(len(batch.samples) for batches in window for batch in batches) for window in windows]
        growth = samples[moment.step] / (samples[moment.step - 1] or 1) if samples and moment.step else 1.0
        held = moment.holdings("weights")
        shares = held.shares() if moment.scenario.clip_norm else {}
        replica = moment.layout.replica(held.device_with(self.replica, self.name))
        return Scene(moment.scenario, step, passes, growth, replica, moment.layout, moment.devices, sizes, shares)

    def _best_guess(self, scene: Scene) -> str:
        best, reach = "", 0
        if sum(math.prod(each.start.shape) for each in self._alone(scene.scenario).parameters) <= _MAX_ELEMENTS:
            for guess in guesses(scene):
                if (count := self._steps_explained(guess)) > reach:
                    best, reach = guess.text, count
                if reach == _FOLLOWED:
                    break
        return best

    def _untrained(self, actual: Array, parameter: ops.Parameter) -> str:
        scenario = self.moment.scenario
        offsets = np.unique(actual - recipes.make(parameter.start))
        if len(offsets) == 1 and any(isinstance(e, ops.Restart) for e in scenario.operations[: self.moment.operation]):
            return f"this {parameter.role} parameter was not restored from the checkpoint"
        if len(offsets) == 1 and scenario.distinct_starts:
            return f"this {parameter.role} parameter was not given the first replica's start value"
        if scenario.network and parameter.role == "buffer":
            return "this buffer did not count each training sample once"
        return f"this {parameter.role} parameter moved"

    def _circumstance(self, parameter: ops.Parameter) -> str:
        """Where no mistake fits, say what is special about this step or this parameter."""
        moment, parameters = self.moment, self.moment.scenario.parameters
        event = moment.scenario.operations[moment.operation - 1] if moment.operation and not moment.step else None
        if type(event) in _EVENTS:
            words = "a checkpoint was loaded" if getattr(event, "checkpoint", "") else _EVENTS[type(event)]
            return f"it is the first step after {words}"
        if moment.scenario.evaluates:
            return "an evaluation ran between a backward pass and the update"
        if parameter.tied_to or any(each.tied_to == parameter.name for each in parameters):
            return "it is a tied parameter"
        return ""

    def pattern(self) -> str:
        moment, (actual, expected) = self.moment, self._actual_and_expected(self.moment)
        update, of_weights = moment.updates[self.replica // moment.devices], self.quantity == "weights"
        parameter = next(each for each in moment.scenario.parameters if each.name == self.name)
        if actual is None or expected is None or actual.shape != expected.mid.shape:
            return ""
        if update.skipped:
            return "the step should have been skipped"
        if reading := not_finite(actual):
            return reading
        if parameter.role in ("frozen", "buffer"):
            return self._untrained(actual, parameter)
        if isinstance(moment.scenario.operations[moment.operation], ops.StepAgain):
            return "the last gradient was applied again"
        for other, value in getattr(update, self.quantity).items():
            if other != self.name and value.mid.shape == actual.shape and mismatch(actual, value) is None:
                return f"it is what is expected for {other!r}"
        scene, base = self._scene(), update.before[self.name] if of_weights else np.zeros_like(expected.mid)
        if mismatch(actual, Ball(base, expected.radius, expected.bits)) is None:
            return "it did not move" if of_weights else "the gradient is zero"
        if reading := self._best_guess(scene):
            return reading
        if tail := wrong_tail(actual, expected):
            return f"only {tail} wrong"
        if ratio := factor(actual - base, expected.mid - base, scene.sizes, slack=expected.radius):
            return f"the {'step' if of_weights else 'gradient'} is {ratio}"
        return self._circumstance(parameter) or lost_precision(actual - base, expected.mid - base)

    def series(self, element: int) -> Series | None:
        def point(moment: Moment) -> Point | None:
            actual, expected = self._actual_and_expected(moment)
            if actual is None or expected is None or actual.shape != expected.mid.shape:
                return None
            step = moment.updates[self.replica // moment.devices].number
            return step, float(actual.flat[element]), float(expected.mid.flat[element])

        holder = self.moment.holdings(self.quantity).holder(self.replica, self.name, element)
        label = f"{self.quantity} of {self.name!r}, element {element}, {holder}"
        walk = moments(self.plays, self.histories, self.offer, Mutation())
        return series_through(self.moment, walk, self.quantity, label, point)
