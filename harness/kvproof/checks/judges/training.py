"""Judges the training scenarios of one cell together. The first step that disagrees is the finding."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvproof.checks import evidence as kinds
from kvproof.checks.judges import data, movement
from kvproof.checks.judges.compare import Array, factor, lost_precision, mismatch, require_power, show, world_sizes
from kvproof.checks.judges.explain import WrongArray, counts_padding
from kvproof.checks.judges.observations import evidence, must_be_refused
from kvproof.checks.judges.timeline import Moment, Point, moments, series_through
from kvproof.guest.protocol import observations
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import Die
from kvproof.model.errors import CannotTell
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.scenario import Play
from kvproof.oracle.error_bounds import Ball
from kvproof.oracle.training import Mutation

_Findings = Iterator[Finding | None]
_REPORTED = {"learning_rate": "learning rate", "norm": "gradient norm", "loss": "loss"}
_KINDS = {
    "placement": kinds.PLACEMENTS,
    "counts": kinds.UPDATE_COUNTS,
    "gradients": kinds.GRADIENTS,
    "weights": kinds.WEIGHTS,
    "state": kinds.STATES,
    "learning_rate": kinds.LEARNING_RATES,
    "norm": kinds.NORMS,
    "loss": kinds.LOSSES,
    "metric": kinds.LOSSES,
}


def _drift(moment: Moment, quantity: str) -> Finding | None:
    first: dict[str, tuple[int, Array]] = {}
    holdings = moment.holdings(quantity)
    for device, arrays in enumerate(holdings.views):
        for name, array in arrays.items():
            other, model = first.setdefault(name, (device, array))
            if array.shape != model.shape or array.tobytes() != model.tobytes():
                element = int(np.argmax(array != model)) if array.shape == model.shape else 0
                where = (
                    f"step {moment.updates[0].number}, {quantity} {name!r}, {holdings.holder(device, name, element)}"
                )
                message = f"{where} is not bit for bit what {holdings.holder(other, name, element)} holds"
                close = array.shape == model.shape and lost_precision(array, model)
                pattern = "they differ in the last bits, as sums taken in different orders do" if close else ""
                return Finding(
                    "fail", "replicas-differ", message, where, show(array, element), show(model, element), pattern
                )
    return None


def _shared_states(moment: Moment) -> int:
    """Count the arrays of optimizer state that another replica holds too, and that hold a number other than zero."""
    holdings = moment.holdings("state")
    live = {name for own in holdings.views for name, array in own.items() if np.nan_to_num(array).any()}
    return sum(count for count in map(holdings.copies, live) if count > 1)


def _gap(moment: Moment, quantity: str) -> Finding | None:
    """Demand that the parts make up each array. Whole replicas may leave gradients out: their weights tell."""
    holdings, update = moment.holdings(quantity), moment.updates[0]
    if not holdings.is_split and not moment.scenario.network:
        return None
    for name, expected in getattr(update, quantity).items():
        absent = not holdings.copies(name)
        if quantity == "gradients" and not (any(holdings.views) and expected.mid.any()):
            continue  # none can be observed, or a zero one need not exist
        if quantity == "gradients" and (lacking := moment.holdings("weights").holder_without(name, holdings)):
            where = f"step {update.number}, gradients of {name!r}, {lacking}"
            return Finding("fail", "no-gradient", f"{where}: there is none", where, "none", show(expected.mid))
        where = f"step {update.number}, {quantity} of {name!r}"
        if holder := holdings.holder_at_odds(name):
            message = f"{where}: {holder} holds parts that differ where they overlap"
            return Finding("fail", "replicas-differ", message, where, "different values", "the same bits")
        if not absent and (gap := holdings.gap(name)):
            return Finding("fail", "not-covered", f"{where}: {gap}", where, gap, "each element on some device")
    return None


class _Judge:
    def __init__(self, plays: Sequence[Play], histories: Sequence[History], offer: Capabilities) -> None:
        self._plays, self._histories, self._offer = plays, histories, offer
        self._bounds: dict[object, tuple[float, float, str]] = {}
        self.compared: Counter[str] = Counter()

    def _note_bound(self, moment: Moment, bound: float, size: float, what: str, *, about: str = "") -> None:
        """A network's bound is wide where a ReLU's input is nearly 0, so the best of its later steps counts."""
        step = min(moment.step, 1) if moment.scenario.network else moment.step
        key = (moment.play, moment.operation, step, about or what)
        noted = (bound, size / moment.layout.devices, what)
        kept = self._bounds.setdefault(key, noted)
        if bound * kept[1] < kept[0] * noted[1]:
            self._bounds[key] = noted

    def _sizes(self, moment: Moment) -> dict[str, int]:
        return world_sizes(moment.layout, self._plays[moment.play].workers)

    def _placement(self, moment: Moment) -> _Findings:
        flag = moment.scenario.update_on_kvstore
        expected = None if flag is None else "store" if flag else "worker"
        for rank in range(moment.ranks):
            signs = moment.actual(observations.PLACEMENT, rank)
            if not signs or not set(signs.values()) <= {"store", "worker"}:
                raise CannotTell(f"the driver breaks the contract: placement() returned {dict(signs)}")
            self.compared[kinds.PLACEMENTS] += len(signs)
            expected = expected or next(iter(signs.values()))
            if wrong := [sign for sign, place in signs.items() if place != expected]:
                actual, asked = f"on the {signs[wrong[0]]}", "left unset" if flag is None else flag
                message = f"update_on_kvstore was {asked}, and rank {rank} updates {actual} ({', '.join(wrong)})"
                pattern = (
                    "what it says and what it does differ" if len(wrong) < len(signs) else "the choice was ignored"
                )
                yield Finding("fail", "flag-ignored", message, f"rank {rank}", actual, f"on the {expected}", pattern)

    def _counts(self, moment: Moment) -> _Findings:
        counts = [
            (n, name, replica)
            for replica, own in enumerate(moment.by_device(observations.COUNTS))
            for name, n in own.items()
        ]
        update = moment.updates[-1]
        self.compared[kinds.UPDATE_COUNTS] += len(counts)
        if not (wrong := [each for each in counts if each[0] != update.count]):
            return
        count, name, replica = max(wrong, key=lambda each: (each[0], -each[2]))
        where, (rank, device) = (
            f"step {update.number}, counter {name!r}, replica {replica}",
            divmod(replica, moment.devices),
        )

        def point(other: Moment) -> Point:
            return (
                other.updates[-1].number,
                other.actual(observations.COUNTS, rank)[device].get(name),
                other.updates[-1].count,
            )

        walk = moments(self._plays, self._histories, self._offer, Mutation())
        series = series_through(moment, walk, "counts", f"counter {name!r} on replica {replica}", point)
        message = f"{where} stands at {count} updates, and {update.count} are expected"
        pattern = factor(count, update.count, self._sizes(moment))
        yield Finding("fail", "update-count", message, where, str(count), str(update.count), pattern, series)

    def _arrays(self, moment: Moment, quantity: str) -> _Findings:
        yield _gap(moment, quantity)
        drift = None if self._offer.asynchronous else _drift(moment, quantity)
        replicas = moment.arrays(quantity)
        alike = not (drift or self._offer.asynchronous) and all(each.keys() == replicas[0].keys() for each in replicas)
        for replica, arrays in enumerate(replicas[:1] if alike else replicas):  # if alike, then bit for bit
            update = moment.updates[replica // moment.devices]
            for name, expected in getattr(update, quantity).items():
                if name not in arrays:
                    if quantity == "weights":
                        raise CannotTell(f"the driver breaks the contract: weights() lacks {name!r}")
                    continue
                holders = moment.holdings(quantity).copies(name) if alike else 1
                self.compared[_KINDS[quantity]] += holders
                if quantity == "weights" and movement.must_move(update, name):
                    self.compared[kinds.WEIGHT_CHANGES] += holders
                if wrong := mismatch(arrays[name], expected):
                    culprit = WrongArray(self._plays, self._histories, self._offer, moment, quantity, replica, name)
                    cause = "wrong-update" if quantity == "weights" else "wrong-gradient"
                    cause = "replicas-differ" if drift else cause if np.isfinite(arrays[name]).all() else "non-finite"
                    holder = moment.holdings(quantity).holder(replica, name, wrong.element)
                    where = f"step {update.number}, {quantity} of {name!r}, {holder}"
                    message = f"{where}: {wrong.extent}" + (", and the replicas disagree" if drift else "")
                    series = culprit.series(wrong.element)
                    yield Finding(
                        "fail", cause, message, where, wrong.actual, wrong.expected, culprit.pattern(), series
                    )
        yield drift

    def _reported(self, moment: Moment, quantity: str, what: str, expected: Ball, where: str) -> _Findings:
        self._note_bound(moment, float(expected.radius), abs(float(expected.mid)), what)
        for rank in range(moment.ranks):
            actual = evidence(
                moment.history, Place(moment.operation, max(0, moment.step), rank, observations.reported(quantity))
            )
            if actual is None:
                continue
            self.compared[_KINDS[quantity]] += 1
            if wrong := mismatch(actual, expected):
                message = f"{where}: the {what} that rank {rank} reports differs from one device's"
                pattern = "" if quantity == "learning_rate" else factor(actual, expected.mid, self._sizes(moment))
                if quantity == "metric" and counts_padding(self._plays, self._histories, self._offer, moment, actual):
                    pattern = "the samples that pad the last batch are counted in the loss"
                yield Finding(
                    "fail", "wrong-report", message, f"{where}, rank {rank}", wrong.actual, wrong.expected, pattern
                )

    def _moved(self, found: Finding | int) -> _Findings:
        if isinstance(found, Finding):
            yield found
        else:
            self.compared[kinds.WEIGHT_CHANGES] += found

    def _refused(self, history: History, operation: int, ranks: Iterable[int], why: str) -> _Findings:
        for rank in ranks:
            self.compared[kinds.REFUSALS] += 1
            yield must_be_refused(history, operation, rank, why)

    def _served(self, moment: Moment, fit: ops.Fit, leg: str) -> list[data.Epoch]:
        epochs = data.served(moment.history, moment.operation, fit, moment.ranks, moment.layout.replicas, leg)
        self.compared[kinds.SAMPLES] += sum(len(batch) for epoch in epochs for own in epoch for batch in own)
        return epochs

    def _step(self, moment: Moment) -> _Findings:
        update = moment.updates[0]
        self.compared.update(dict.fromkeys([*map(_KINDS.__getitem__, moment.quantities), kinds.WEIGHT_CHANGES], 0))
        if "placement" in moment.quantities:
            yield from self._placement(moment)
        if "counts" in moment.quantities:
            yield from self._counts(moment)
        for quantity in ("gradients", "weights"):
            if quantity in moment.quantities and not (update.skipped and quantity == "gradients"):
                yield from self._arrays(moment, quantity)
        if "state" in moment.quantities:
            self.compared[kinds.STATES] += _shared_states(moment)
            yield _drift(moment, "state")
        if "weights" not in moment.quantities and isinstance(moment.scenario.operations[moment.operation], ops.Fit):
            yield _drift(moment, "weights")
            yield from self._moved(movement.in_step(moment))
        for quantity, what in _REPORTED.items():
            if quantity in moment.quantities and not update.skipped:
                expected = getattr(update, quantity)
                expected = Ball.of(expected, 24).inexact(4) if quantity == "learning_rate" else expected
                if expected is None:
                    raise CannotTell(f"the scenario is not legal: it observes a {what}, and has none")
                yield from self._reported(moment, quantity, what, expected, f"step {update.number}")
        bound = max(float(np.max(weight.radius)) for weight in update.weights.values())
        moved = max(float(np.abs(weight.mid - update.before[name]).max()) for name, weight in update.weights.items())
        self._note_bound(moment, bound, moved, f"step {update.number}", about="weights")

    def _update_count(self, moment: Moment, expected: int) -> _Findings:
        if not moment.history.mishaps:
            for rank in range(moment.ranks):
                places = moment.history.observations
                taken = len({p.step for p in places if p[::2] == (moment.operation, rank) and p.quantity in _KINDS})
                if taken != expected:
                    message = f"rank {rank} took {taken} updates, and the data and the window length make {expected}"
                    yield Finding("fail", "update-count", message, f"rank {rank}", str(taken), str(expected))

    def _operation(self, moment: Moment) -> _Findings:
        operations = moment.scenario.operations
        match operation := operations[moment.operation]:
            case ops.Train(refused=""):
                yield from self._update_count(moment, len(operation.windows))
            case ops.Train(refused=why):
                dead = {each.rank for each in operations[: moment.operation] if isinstance(each, Die)}
                yield from self._refused(moment.history, moment.operation, set(range(moment.ranks)) - dead, why)
            case ops.Fit():
                epochs = self._served(moment, operation, "served")
                yield data.judge_peers(moment.history, moment.operation, moment.ranks, "served")
                if operation.judged == "updates":
                    expected = data.expected_updates(operation, moment.layout.replicas, self._offer)
                    yield from self._update_count(moment, expected)
                yield data.judge_coverage(epochs, operation, self._offer)
                if operation.judged == "order":
                    yield data.judge_order(epochs, operation)
                if operation.judged != "updates":
                    yield from self._moved(movement.in_fit(moment, "served"))
            case ops.Refit(fit=fit):
                whole_run = self._served(moment, fit, "served")
                yield data.judge_coverage(whole_run, fit, self._offer)
                yield data.judge_position(whole_run, self._served(moment, fit, "resumed"), operation)
                for leg in ("served", "resumed"):
                    yield data.judge_peers(moment.history, moment.operation, moment.ranks, leg)
                    yield from self._moved(movement.in_fit(moment, leg))
            case ops.Evaluate():
                assert moment.metric is not None
                yield from self._reported(moment, "metric", "mean loss", moment.metric, "evaluation")

    def findings(self) -> _Findings:
        for play, history in zip(self._plays, self._histories, strict=False):
            assert isinstance(play.scenario, ops.TrainingScenario)
            if why := play.scenario.refused:
                yield from self._refused(history, -1, range(self._offer.processes(play.devices, play.workers)[0]), why)
        for moment in moments(self._plays, self._histories, self._offer, Mutation()):
            yield from self._step(moment) if moment.updates else self._operation(moment)
        if not self._histories[-1].mishaps:
            for bound in self._bounds.values():
                require_power(*bound)


def judge(plays: Sequence[Play], histories: Sequence[History], offer: Capabilities) -> Finding | Pass:
    cell = _Judge(plays, histories, offer)
    return next(filter(None, cell.findings()), None) or Pass(dict(cell.compared))
