"""Interprets a training scenario as one device would run it, on all the samples at once."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvproof.guest import recipes
from kvproof.guest.layout import Layout
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec
from kvproof.model.errors import CannotTell
from kvproof.model.offer import Capabilities
from kvproof.oracle import network
from kvproof.oracle.error_bounds import PRECISION, Ball, Floats, is_power_of_two, joined, total
from kvproof.oracle.optimizers import Rule, Slot, compress, only_rows

_CLIP_GUARD = 1e-6  # systems add up to this much to the norm before they divide by it


@dataclass(frozen=True)
class Mutation:
    """A deliberate mistake. If a mutated run gives the actual values, that is the diagnosis."""

    shares: tuple[float, ...] = ()  # how much each replica's gradient counts
    passes: tuple[float, ...] = ()  # how much each micro-batch of a window counts
    factor: float = 1.0  # on the whole gradient
    since: int = 1  # the first step that the three above apply to
    count_stride: int = 1
    count_shift: int = 0
    schedule_stride: int = 1
    schedule_shift: int = 0
    forgets: str = ""  # "state", "count" or "schedule": what a checkpoint or an assignment loses
    normed: Mapping[str, Floats] | None = None  # how often each element counts in the norm that is clipped


@dataclass(frozen=True)
class Update:
    """All that is expected after one update. Dicts are by parameter name."""

    number: int  # of the step in the whole run, from 1
    weights: dict[str, Ball]
    before: dict[str, Floats]
    count: int
    gradients: dict[str, Ball] = field(default_factory=dict)
    learning_rate: float = 0.0
    norm: Ball | None = None
    loss: Ball | None = None
    skipped: bool = False


@dataclass
class _State:
    slots: dict[str, Slot]
    rule: Rule
    steps: int = 0
    count: int = 0
    position: int = 0


Checkpoints = dict[str, _State]
_Share = tuple[int, ops.Batch]  # a replica, and one of its batches


class _Distances(NamedTuple):
    parameter: ops.Parameter
    stack: Ball  # weight - target, a sample to a row
    origins: list[int]  # the share that each sample came from
    rows: list[int] | None  # the row that each sample uses, if the parameter is sparse


def _column(values: Sequence[float], axes: int) -> Floats:
    return np.array(values, dtype=np.float64).reshape(-1, *[1] * (axes - 1))


def _half_square(stack: Ball, weighted: Ball) -> Ball:
    return (stack * weighted).sum() * 0.5


class Model:
    """The one-device run. `checkpoints` is shared by the plays of a cell.

    It asks the layout only for numbers of batches and of devices, which bear on what may round.
    """

    def __init__(
        self,
        scenario: ops.TrainingScenario,
        offer: Capabilities,
        layout: Layout,
        rank_devices: int,
        checkpoints: Checkpoints,
        mutation: Mutation,
    ) -> None:
        self._scenario, self._offer, self._mutation, self._checkpoints = scenario, offer, mutation, checkpoints
        self._layout, self._devices, self._ranks = layout, rank_devices, layout.devices // rank_devices
        self._bits = PRECISION[scenario.dtype]
        self._master_bits = 24 if scenario.multi_precision else self._bits
        self._owners = {each.name: each for each in scenario.parameters if not each.tied_to}
        self._start()

    def _start(self) -> None:
        slots = {name: Slot(self._held(each.start)) for name, each in self._owners.items()}
        self._state = _State(slots, Rule(self._scenario.optimizer, self._offer))
        self._residuals: dict[tuple[str, int], Ball] = {}
        self._views = [self._weights()] * self._ranks  # on an asynchronous store, what each rank pulled last

    def _held(self, recipe: ArraySpec) -> Ball:
        unit = abs(recipe.scale) if is_power_of_two(recipe.scale) else None
        held = Ball.of(recipes.make(recipe), self._bits, unit=unit)
        return held if self._master_bits == self._bits else held.rounded(self._master_bits)

    def _weights(self) -> dict[str, Ball]:
        weights = {name: slot.weight for name, slot in self._state.slots.items()}
        if self._master_bits != self._bits:
            weights = {name: weight.rounded(self._bits) for name, weight in weights.items()}
        return {each.name: weights[each.tied_to or each.name] for each in self._scenario.parameters}

    def _distances(self, weights: dict[str, Ball], shares: Sequence[_Share]) -> Iterator[_Distances]:
        """Yield weight - target for each parameter that some sample uses."""
        seed = self._scenario.seed
        for parameter in self._scenario.parameters:
            using = [(n, batch) for n, (_, batch) in enumerate(shares) if parameter.name not in batch.unused]
            samples = [sample for _, batch in using for sample in batch.samples]
            if parameter.role == "buffer" or not samples:
                continue
            origins = [number for number, batch in using for _ in batch.samples]
            weight, targets = weights[parameter.name], recipes.targets(seed, parameter, samples)
            unit: float | None = 1.0
            if (scales := {batch.scale for _, batch in using}) != {1}:
                targets = targets * _column([shares[number][1].scale for number in origins], targets.ndim)
                unit = min(map(abs, scales)) if all(map(is_power_of_two, scales)) else None
            if parameter.role != "sparse":
                yield _Distances(parameter, weight.minus(Ball.of(targets, self._bits, unit=unit)), origins, None)
                continue
            rows = recipes.rows(seed, parameter, samples)
            stack = weight.minus(Ball.of(targets[:, np.newaxis], self._bits, unit=unit))
            chosen = np.arange(len(weight.mid)) == rows[:, np.newaxis]
            stack = stack.where(chosen.reshape(*chosen.shape, *[1] * (weight.mid.ndim - 1)), 0.0)
            yield _Distances(parameter, stack, origins, rows.tolist())

    def _divisors(self, shares: Sequence[_Share], passes: int, full_passes: int) -> tuple[int, list[float], bool]:
        """Return what the sum is divided by, each batch's weight in it, and whether no order of division rounds."""
        conventions, sizes = self._offer.conventions, [len(batch.samples) for _, batch in shares]
        samples, weights = sum(sizes), [1.0] * len(shares)
        if conventions.weighting == "batch":
            weights = [samples / (size * len(shares)) if size else 0.0 for size in sizes]
        if conventions.short_window == "full-length":
            weights = [weight * passes / full_passes for weight in weights]
        mutation = self._mutation if self._state.steps >= self._mutation.since else Mutation()
        for number, (replica, _) in enumerate(shares if mutation.shares or mutation.passes else ()):
            weights[number] *= mutation.shares[replica] if mutation.shares else 1
            weights[number] *= mutation.passes[number * passes // len(shares)] if len(mutation.passes) == passes else 1
        divisors = [self._layout.devices, passes, full_passes, *filter(None, sizes)]
        exact = conventions.averaging == "once" or all(map(is_power_of_two, divisors))
        return samples, [weight * mutation.factor for weight in weights], exact

    def _compressed(self, name: str, stack: Ball, replicas: list[int]) -> Ball:
        """Return what the senders send, as a stack."""
        assert self._scenario.compression is not None
        senders, sent = np.array(replicas) // (self._devices if self._offer.distributed else 1), []
        for sender in np.unique(senders).tolist():
            own, residual = stack.take(senders == sender).total(), self._residuals.get((name, sender))
            value, self._residuals[name, sender] = compress(own, residual, self._scenario.compression)
            sent.append(value.take(np.newaxis))
        return joined(sent)

    def _of_network(
        self, weights: dict[str, Ball], shares: Sequence[_Share], scales: Sequence[float], *, exact: bool
    ) -> tuple[dict[str, Ball], Ball]:
        scenario = self._scenario
        assert scenario.network is not None
        texts = recipes.texts(scenario, [sample for _, batch in shares for sample in batch.samples])
        counted = [scale for scale, (_, batch) in zip(scales, shares, strict=True) for _ in batch.samples]
        exact = exact and is_power_of_two(self._layout.devices)
        uses, loss = network.gradients(
            scenario.network, weights, texts, counted, devices=self._layout.devices, exact=exact
        )
        return {
            name: total([uses[each.name] for each in scenario.parameters if name in (each.name, each.tied_to)])
            for name, owner in self._owners.items()
            if owner.role == "dense"
        }, loss

    def _count_samples(self, shares: Sequence[_Share]) -> None:
        layers = self._scenario.network.layers if self._scenario.network else ()
        for (name,) in (layer.weights for layer in layers if layer.form == "counter"):
            seen = sum(len(batch.samples) for replica, batch in shares if replica == 0)
            self._state.slots[name] = Slot(self._state.slots[name].weight + seen)

    def _gradients(
        self, weights: dict[str, Ball], shares: Sequence[_Share], passes: int, full_passes: int
    ) -> tuple[dict[str, Ball], dict[str, list[int]], Ball | None]:
        """Return the mean gradients, the rows that each sparse one touches, and the mean loss."""
        samples, scales, exact = self._divisors(shares, passes, full_passes)
        if self._scenario.network:
            found, loss = self._of_network(weights, shares, scales, exact=exact)
            return found, {}, loss
        uses: dict[str, list[Ball]] = {}
        replicas: dict[str, list[int]] = {}
        rows: dict[str, list[int]] = {}
        losses = []
        for parameter, stack, origins, own_rows in self._distances(weights, shares):
            weighted = stack
            if any(scales[number] != 1 for number in origins):
                weighted = stack * Ball.of(_column([scales[n] for n in origins], stack.mid.ndim), self._bits)
            if "loss" in self._scenario.observe:
                losses.append(_half_square(stack, weighted))
            if parameter.role != "frozen":
                owner = parameter.tied_to or parameter.name
                uses.setdefault(owner, []).append(weighted)
                replicas.setdefault(owner, []).extend(shares[number][0] for number in origins)
                if own_rows is not None:
                    rows.setdefault(owner, []).extend(own_rows)
        stacks = {name: joined(own) for name, own in uses.items()}
        if self._scenario.compression:
            stacks = {name: self._compressed(name, stack, replicas[name]) for name, stack in stacks.items()}
        gradients = {name: stack.total(divided_by=samples, exact=exact) for name, stack in stacks.items()}
        if self._offer.conventions.unused == "zero":
            idle = [name for name, each in self._owners.items() if each.role == "dense" and name not in gradients]
            gradients |= {name: Ball.of(np.zeros_like(weights[name].mid), self._bits) for name in idle}
        return gradients, rows, total(losses, divided_by=samples, exact=False) if losses else None

    def _clipped(self, gradients: dict[str, Ball]) -> tuple[dict[str, Ball], Ball | None]:
        limit = self._scenario.clip_norm
        if limit is None or not gradients:
            return gradients, None
        squares = {name: each * each for name, each in gradients.items()}
        if (normed := self._mutation.normed) is not None:
            squares = {name: each * Ball.of(normed.get(name, 0.0), each.bits) for name, each in squares.items()}
        # A norm may be taken for each tensor and shard first, and then over those.
        norm = total([each.sum() for each in squares.values()]).sqrt().inexact(6 + self._layout.devices)
        guard = Ball(np.asarray(_CLIP_GUARD / 2), _CLIP_GUARD / 2, norm.bits)
        ratio = Ball.of(limit, norm.bits) / (norm + guard)
        if ratio.mid - ratio.radius >= 1:
            return gradients, norm
        return {name: each * ratio.minimum(1.0) for name, each in gradients.items()}, norm

    def _update(self, weights: dict[str, Ball], shares: Sequence[_Share], passes: int, full_passes: int) -> Update:
        state, mutation, conventions = self._state, self._mutation, self._offer.conventions
        before = {name: weight.mid for name, weight in self._weights().items()}
        rate = state.rule.rate(max(0, state.position + mutation.schedule_shift))
        advance = mutation.schedule_stride * (self._layout.replicas if conventions.schedule_unit == "replica" else 1)
        state.steps += 1
        if any(batch.poisoned for _, batch in shares):
            if not self._scenario.skip_nonfinite:
                raise CannotTell("the scenario is not legal: a poisoned batch needs `skip_nonfinite`")
            state.position += advance if conventions.schedule_on_skip == "advanced" else 0
            return Update(state.steps, self._weights(), before, state.count, skipped=True)
        gradients, rows, loss = self._gradients(weights, shares, passes, full_passes)
        applied = gradients
        if self._scenario.network and any(each.unit is not None for each in gradients.values()):
            # A system may clip and apply a gradient that is still a sum to be made, and so round each of its terms.
            applied = self._of_network(weights, shares, self._divisors(shares, passes, full_passes)[1], exact=False)[0]
        applied, norm = self._clipped(applied)
        gradients = gradients if norm is None else applied
        for name, gradient in applied.items():
            owner, slot = self._owners[name], state.slots[name]
            wide = gradient if self._master_bits == self._bits else gradient.rounded(self._master_bits)
            stride = mutation.count_stride + (mutation.count_shift if slot.count == 0 else 0)
            after = state.rule.apply(slot, wide, rate * owner.lr_mult, wd_mult=owner.wd_mult, stride=stride)
            state.slots[name] = only_rows(slot, after, rows[name]) if name in rows else after
        self._count_samples(shares)
        state.count += mutation.count_stride
        state.position += advance
        return Update(state.steps, self._weights(), before, state.count, gradients, rate, norm, loss)

    def step(self, window: ops.Window, full_passes: int) -> list[Update]:
        """Take one step, and return what is expected on each rank. `full_passes` is the length of a whole window."""
        shares = [share for batches in window for share in enumerate(batches)]
        if not self._offer.asynchronous:
            return [self._update(self._weights(), shares, len(window), full_passes)] * self._ranks
        updates = []
        for rank in range(self._ranks):
            own = [share for share in shares if share[0] // self._devices == rank]
            updates.append(self._update(self._views[rank], own, len(window), full_passes))
            self._views[rank] = updates[-1].weights
        return updates

    def go_on_from(self, weights: Mapping[str, NDArray[np.floating]]) -> None:
        """Take the next step from the weights that the target has, once they have been judged.

        A bound that is carried through a network's layers grows many times over with each step.
        """
        for name, slot in self._state.slots.items():
            held = weights.get(name)
            if held is not None and held.shape == slot.weight.mid.shape and np.isfinite(held).all():
                self._state.slots[name] = replace(slot, weight=Ball.of(held, self._bits))

    def standing(self) -> list[Update]:
        """Return what is expected on each rank when nothing has moved."""
        views = self._views if self._offer.asynchronous else [self._weights()] * self._ranks
        state = self._state
        return [Update(state.steps, view, {n: w.mid for n, w in view.items()}, state.count) for view in views]

    def mean_loss(self, samples: Sequence[int]) -> Ball:
        distances = self._distances(self._weights(), [(0, ops.Batch(tuple(samples)))])
        return total([_half_square(each.stack, each.stack) for each in distances], divided_by=len(samples), exact=False)

    def _forget(self, names: Sequence[str]) -> None:
        for name in names:
            slot = self._state.slots[name]
            if self._mutation.forgets == "count":
                self._state.slots[name] = replace(slot, count=0)
            elif self._mutation.forgets == "state":
                self._state.slots[name] = Slot(slot.weight)

    def change(self, operation: ops.TrainingOperation) -> None:
        """Carry out an operation that observes nothing."""
        match operation:
            case ops.SetLearningRate(value=value):
                self._state.rule.options["learning_rate"] = value
            case ops.SetWeights(name=name, recipe=recipe):
                self._state.slots[name] = replace(self._state.slots[name], weight=self._held(recipe))
                self._forget([name])
            case ops.Save(name=name):
                self._checkpoints[name] = copy.deepcopy(self._state)
            case ops.Restart(checkpoint=checkpoint):
                self._start()
                if checkpoint:
                    if checkpoint not in self._checkpoints:
                        raise CannotTell(f"the scenario is not legal: nothing saved the checkpoint {checkpoint!r}")
                    self._state = copy.deepcopy(self._checkpoints[checkpoint])
                    self._forget(list(self._owners))
                    if self._mutation.forgets:
                        self._state.position = 0
                    if self._mutation.forgets in ("count", "state"):
                        self._state.count = 0
