"""One step's gradients as vectors, with the tolerance that the run itself gives."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvproof.guest.protocol.events import Sketches
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

Vector = NDArray[np.float64]

# Relative error allowed for the lowest precision in the backward pass. Wide types add long sums in another order,
# which costs some hundred units of rounding. Narrow ones accumulate in float32, and round each result once.
_FLOORS = {"bfloat16": 4 * 2.0**-7, "float16": 8 * 2.0**-10, "float32": 256 * 2.0**-23, "float64": 4096 * 2.0**-52}
_SPREADS = 8  # the replay moved by one rounding error is one sample of the noise, so allow several
_WIDEST = 0.2  # a tolerance past this would hide real faults
_SHARE = 0.05  # of the whole gradient, added to each parameter's: one that cancels to nothing keeps its rounding


def step_of(trace: Trace, index: int) -> Step | None:
    return trace.steps[index] if index < len(trace.steps) else None


def lowest_precision(steps: Sequence[Step]) -> str:
    used = {name for step in steps for name in (*step.precision, *step.dtypes)}
    return next((name for name in _FLOORS if name in used), "float32")


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def divisor_tables(steps: Sequence[Step]) -> list[Vector]:
    """Return each divisor of the loss, by run and then by backward pass, if all those losses are built alike."""
    runs = [step.divisors for step in steps]
    if len({len(run) for run in runs}) > 1 or len({len(own) for run in runs for own in run}) != 1:
        return []
    return list(np.array(runs, dtype=np.float64).transpose(2, 0, 1))


def is_finite(sketches: Sketches) -> bool:
    return all(np.isfinite(np.frombuffer(sketch)).all() for sketch in sketches.values())


class Comparison:
    """The ranks' gradient beside the one-device gradient, at one step, before clipping or as the optimizer got it."""

    def __init__(self, trial: Trial, index: int, *, before_clip: bool) -> None:
        self.trial, self.index, self.before_clip = trial, index, before_clip
        self.ranks, self.joint = trial.at(index), step_of(trial.joined_replay, index)
        if self.joint and (self.joint.optimizer != self.ranks[0].optimizer or not is_finite(self.joint.gradient)):
            self.joint = None
        self.precision = lowest_precision(self.ranks)
        self.floor = _FLOORS[self.precision]
        # The spread of 16-bit weights may excuse a difference, but is too coarse to show a match.
        self._narrow = any(step.narrow_weights for step in self.ranks)
        self._slices: dict[str, slice] = {}
        self._size = 0
        for step in filter(None, [*self.ranks, self.joint]):
            for name, sketch in step.gradient.items():
                if name not in self._slices:
                    self._slices[name] = slice(self._size, self._size + len(sketch) // 8)
                    self._size += len(sketch) // 8
        self.seen = self._mean_of_ranks()
        self.due = self.gradient_of(self.joint) if self.joint else np.zeros(self._size)
        nudged = step_of(trial.perturbed_replay, index)
        self._spread = (
            self.gradient_of(nudged) - self.due
            if nudged and self.joint and is_finite(nudged.gradient | nudged.before_clip)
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
        return norm(self._spread) / (norm(self.due) or 1.0)

    @property
    def tolerance(self) -> float:
        """The relative error allowed in the gradient as a whole."""
        return self.floor + _SPREADS * self.spread

    @property
    def tolerance_of_a_match(self) -> float:
        return self.floor if self._narrow else self.tolerance

    @property
    def agrees(self) -> bool:
        sharp = self.joint is not None and self.tolerance_of_a_match < _WIDEST
        return sharp and not self.misfits(self.seen, self.due, noisy=not self._narrow)

    @property
    def is_blurred(self) -> bool:
        """Whether rounding alone moves the gradient so far that one device's shows neither a match nor a difference."""
        return self.joint is not None and not self.agrees and not self.misfits(self.seen, self.due)

    def is_about(self, factor: float, size: float) -> bool:
        return math.isclose(factor, size, rel_tol=min(2 * self.tolerance, _WIDEST))

    def misfits(self, seen: Vector, due: Vector, *, noisy: bool = True) -> list[str]:
        """Name the parameters in which two gradients differ by more than rounding."""
        whole = norm(due)
        spreads = _SPREADS * noisy * (whole / norm(self.due) if norm(self.due) else 1.0)
        return [
            name
            for name, part in self._slices.items()
            if not norm(seen[part] - due[part])
            <= self.floor * (norm(due[part]) + _SHARE * whole) + spreads * norm(self._spread[part])
        ]

    @staticmethod
    def error(seen: Vector, due: Vector) -> float:
        return norm(seen - due) / (norm(due) or norm(seen) or 1.0)

    @property
    def joint_is_faithful(self) -> bool:
        """Whether the replay made the ranks' forward passes: all of them, on the same samples, with the same draws."""
        return bool(self.joint and self.joint.micro == self.joint.micro_due and self.follows_forward(self.joint))

    def follows_forward(self, replay: Step) -> bool:
        close = (replay.forward_gap or 0.0) <= max(1e-3, self.floor)
        return close and not any(step.overflowed for step in self.ranks)

    @property
    def denominators(self) -> Vector | None:
        """Find a divisor of the loss that is unequal across the ranks, and on one device is the sum of theirs.

        That is what makes a mean of means. It is returned by rank, then by backward pass.
        """
        close = partial(np.allclose, rtol=self.floor, atol=1e-3)
        for table in divisor_tables([*self.ranks, self.joint]) if self.joint else ():
            ranks, joint = table[:-1], table[-1]
            # A random coefficient is rank 0's on one device, and the other ranks' can be too small to add anything.
            if np.ptp(ranks, axis=0).any() and close(ranks.sum(axis=0), joint) and not close(ranks[0], joint):
                return ranks
        return None

    @property
    def unequal_counts(self) -> Vector | None:
        """What the loss is a mean over, by rank and then by backward pass, if the ranks differ in it."""
        counts = [own.counted for own in self.ranks]
        countable = all(len(own.counted) == own.micro == self.ranks[0].micro for own in self.ranks)
        if countable and counts.count(counts[0]) < len(counts):
            return np.array(counts, dtype=np.float64)
        return self.denominators

    @property
    def sites(self) -> dict[str, str]:
        return self.ranks[0].sites
