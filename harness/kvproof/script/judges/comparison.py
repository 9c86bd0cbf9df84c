"""One step's gradients as vectors, with the tolerance that the run itself gives."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvproof.guest.protocol.events import Sketches
from kvproof.script.recording import Step, Trace
from kvproof.script.sharding.survey import batches_of, fed_calls
from kvproof.script.trial import Trial

Vector = NDArray[np.float64]

# Relative error allowed for the lowest precision in the backward pass. Wide types add long sums in another order,
# which costs some hundred units of rounding. Narrow ones accumulate in float32, and round each result once.
FLOORS = {"bfloat16": 4 * 2.0**-7, "float16": 8 * 2.0**-10, "float32": 256 * 2.0**-23, "float64": 4096 * 2.0**-52}
SPREADS = 8  # the replay moved by one rounding error is one sample of the noise, so allow several
_WIDEST = 0.2  # a tolerance past this would hide real faults
FEWEST_TO_BE_PARALLEL = 8  # numbers, for two gradients to have one direction by more than chance
_SHARE = 0.05  # a near-zero gradient still has rounding error, so add this share of the total norm to its scale


def step_of(trace: Trace, index: int) -> Step | None:
    return trace.steps[index] if index < len(trace.steps) else None


def lowest_precision(steps: Sequence[Step]) -> str:
    used = {name for step in steps for name in (*step.precision, *step.dtypes)}
    return next((name for name in FLOORS if name in used), "float32")


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def is_finite(sketches: Sketches) -> bool:
    return all(np.isfinite(np.frombuffer(sketch)).all() for sketch in sketches.values())


def _content(step: Step) -> int:
    return sum(call.content for call in fed_calls(step)) % 2**62


class Comparison:
    """The ranks' gradient beside the one-device gradient, at one step, before clipping or as the optimizer got it."""

    def __init__(self, trial: Trial, index: int, *, before_clip: bool) -> None:
        self.trial, self.index, self.before_clip = trial, index, before_clip
        self.ranks, self.joined = trial.at(index), step_of(trial.joined_replay, index)
        if self.joined and (self.joined.optimizer != self.ranks[0].optimizer or not is_finite(self.joined.gradient)):
            self.joined = None
        self.precision = lowest_precision(self.ranks)
        self.floor = FLOORS[self.precision]
        # The spread of 16-bit weights may excuse a difference, but is too coarse to show a match.
        self._narrow = any(step.narrow_weights for step in self.ranks)
        self._slices: dict[str, slice] = {}
        self._size = 0
        for step in filter(None, [*self.ranks, self.joined]):
            for name, sketch in step.gradient.items():
                if name not in self._slices:
                    self._slices[name] = slice(self._size, self._size + len(sketch) // 8)
                    self._size += len(sketch) // 8
        self.actual = self._mean_of_ranks()
        self.expected = self.gradient_of(self.joined) if self.joined else np.zeros(self._size)
        perturbed = step_of(trial.perturbed_replay, index)
        self._spread = (
            self.gradient_of(perturbed) - self.expected
            if perturbed and self.joined and is_finite(perturbed.gradient | perturbed.before_clip)
            else np.zeros(self._size)
        )

    def vector(self, sketches: Sketches) -> Vector:
        """Lay sketches out in this step's order. A missing gradient is zero."""
        vector = np.zeros(self._size)
        for name, part in self._slices.items():
            if len(sketches.get(name, b"")) == 8 * (part.stop - part.start):
                vector[part] = np.frombuffer(sketches[name])
        return vector

    def gradient_of(self, step: Step) -> Vector:
        return self.vector(step.gradient | step.before_clip if self.before_clip else step.gradient)

    def _mean_of_ranks(self) -> Vector:
        """A rank whose optimizer holds only a shard of the parameters has no say in the others."""
        holds = [{name: np.ones(len(s) // 8).tobytes() for name, s in step.gradient.items()} for step in self.ranks]
        holders = np.sum([self.vector(own) for own in holds], axis=0)
        return np.asarray(np.sum([self.gradient_of(step) for step in self.ranks], axis=0) / np.maximum(holders, 1))

    def only(self, names: Sequence[str]) -> NDArray[np.bool_]:
        mask = np.zeros(self._size, dtype=bool)
        for name in names:
            mask[self._slices[name]] = True
        return mask

    @property
    def names(self) -> list[str]:
        return list(self._slices)

    @property
    def spread(self) -> float:
        return norm(self._spread) / (norm(self.expected) or 1.0)

    @property
    def tolerance(self) -> float:
        """The relative error allowed in the gradient as a whole."""
        return self.floor + SPREADS * self.spread

    @property
    def tolerance_of_a_match(self) -> float:
        return self.floor if self._narrow else self.tolerance

    @property
    def agrees(self) -> bool:
        sharp = self.joined is not None and self.tolerance_of_a_match < _WIDEST
        return sharp and not self.misfits(self.actual, self.expected, noisy=not self._narrow)

    @property
    def is_blurred(self) -> bool:
        """Whether rounding alone moves the gradient so far that one device's shows neither a match nor a difference."""
        return self.joined is not None and not self.agrees and not self.misfits(self.actual, self.expected)

    def is_about(self, factor: float, size: float) -> bool:
        return math.isclose(factor, size, rel_tol=min(2 * self.tolerance, _WIDEST))

    def misfits(self, actual: Vector, expected: Vector, *, noisy: bool = True) -> list[str]:
        """Name the parameters in which two gradients differ by more than rounding."""
        whole = norm(expected)
        spreads = SPREADS * noisy * (whole / norm(self.expected) if norm(self.expected) else 1.0)
        return [
            name
            for name, part in self._slices.items()
            if not norm(actual[part] - expected[part])
            <= self.floor * (norm(expected[part]) + _SHARE * whole) + spreads * norm(self._spread[part])
        ]

    @staticmethod
    def error(actual: Vector, expected: Vector) -> float:
        return norm(actual - expected) / (norm(expected) or norm(actual) or 1.0)

    @property
    def joined_is_faithful(self) -> bool:
        """Whether the replay made the ranks' forward passes: all of them, on the same samples, with the same draws."""
        if self.trial.split.computes_apart:  # no rank has activations to compare, and a mask may have been misplaced
            return self.joined_is_fed and not any(own.drops_out for own in self.ranks)
        return bool(
            self.joined and self.joined.micro == self.joined.micro_expected and self.follows_forward(self.joined)
        )

    @property
    def joined_is_fed(self) -> bool:
        """Whether the replay had the data of ranks that split the model, whether given it or by itself."""
        trial, split = self.trial, self.trial.split
        if self.joined is None or any(own.overflowed for own in self.ranks):
            return False
        loads_its_own = batches_of(trial.joined_replay, self.index + 1)  # as at another line than the ranks do
        if split.same_inputs or (batches_of(trial.ranks[0], self.index + 1) and not loads_its_own):
            return True
        ranks = trial.everyone or trial.ranks
        stage = (
            [peer for peer in split.peers(rank) if not split.layout.index(peer, "pipeline")] for rank in split.readers
        )
        parts = [[_content(ranks[peer].steps[self.index]) for peer in peers] for peers in stage]
        # Equal inputs are copies, or stretches that happen to be alike. So any number of peers may hold each part.
        totals = {sum(sum(set(each)) for each in parts)} | {
            sum(sum(count // copies * part for part, count in Counter(each).items()) for each in parts)
            for copies in range(1, len(parts[0]) + 1)
            if not any(count % copies for each in parts for count in Counter(each).values())
        }
        return _content(self.joined) in {total % 2**62 for total in totals} - {0}

    @cached_property
    def factors(self) -> dict[str, float]:
        """The parameters whose gradient is a multiple of one device's, each with that multiple."""
        found = {}
        for name, part in self._slices.items():
            actual, expected = self.actual[part], self.expected[part]
            if norm(expected) > self.floor * norm(self.expected) and len(expected) >= FEWEST_TO_BE_PARALLEL:
                factor = float(actual @ expected) / norm(expected) ** 2
                if norm(actual - factor * expected) <= min(self.tolerance, _SHARE) * norm(actual):
                    found[name] = factor
        return found

    @property
    def has_a_parallel(self) -> bool:
        """Whether some gradient has the direction of one device's, which shows that their forward passes were alike."""
        return self.agrees or any(self.factors.values())

    @property
    def joined_is_exact(self) -> bool:
        """Whether a difference from it is the script's own: it was faithful, and made from its own data."""
        return self.joined_is_faithful and not (self.joined_has_stand_ins or self.is_blurred)

    @property
    def joined_has_stand_ins(self) -> bool:
        """Whether the script did not make the ranks' data from their samples, so that some of its own may remain."""
        replays = [self.joined, *(step_of(trace, self.index) for trace in self.trial.rank_replays)]
        return bool(self.joined and self.joined.substituted) or any(each and each.other_targets for each in replays)

    def factor(self, expected: Vector) -> tuple[float, list[str]] | None:
        """Return the one factor between the gradients, with the parameters that have it, if the others are right."""
        for chosen in (self.names, self.misfits(self.actual, expected)):
            mask = self.only(chosen)
            if norm(expected[mask]) and norm(self.actual[mask]):
                factor = float(self.actual[mask] @ expected[mask]) / norm(expected[mask]) ** 2
                if not self.misfits(self.actual, np.where(mask, factor * expected, expected)):
                    return factor, chosen
        return None

    def named_factor(self, factor: float) -> str:
        """Describe a factor that is made of the counts of devices and micro-batches. Rounding makes none of those."""
        devices, micro_batches = len(self.ranks), self.ranks[0].micro
        sizes = {
            devices**2: "the device count squared",
            devices * micro_batches: "the devices times the micro-batches",
            micro_batches: "the number of micro-batches",
        }
        if self.trial.split.computes_apart:
            layout = self.trial.split.layout
            sizes |= {
                size: "a product of the sizes of its groups"
                for size in range(2, layout.devices**2 + 1)
                if layout.devices**2 % size == 0
            }
            sizes |= {layout.replicas: "the number of replicas"}
            sizes |= {layout.length(axis): f"the length of the {axis} axis" for axis in layout.order}
        else:
            sizes |= {devices: "the device count"}
        for size, name in sorted(sizes.items()):
            if size > 1 and self.is_about(factor, size):
                return f"{size} x the expected one, {name}"
            if size > 1 and self.is_about(factor, 1 / size):
                return f"1/{size} of the expected one, {name}"
        return ""

    @property
    def is_reduced_twice(self) -> bool:
        """Whether gradients went through a reduction in the backward pass, and through one outside it."""
        return {"reduction", "manual reduction"} <= self.sites.keys()

    def cause_of(self, factor: float) -> str:
        return "doubled-reduction" if factor > 1 and self.is_reduced_twice else "gradient-factor"

    def follows_forward(self, replay: Step) -> bool:
        close = replay.forward_gap <= max(1e-3, self.floor)
        return close and not any(step.overflowed for step in self.ranks)

    @property
    def sites(self) -> dict[str, str]:
        return self.ranks[0].sites
