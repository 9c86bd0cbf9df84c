"""Reads from the gradients nearest to the loss what each rank's loss is a mean over.

All of it goes by values, so it holds however the loss is written.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvproof.guest.protocol.events import LossTerm
from kvproof.script.judges.comparison import Comparison, Vector
from kvproof.script.step import Step

_EQUAL = 1e-6
_SMOOTHED = 0.01  # a count may have a small constant added, and one over it may be rounded to 16 bits
_LARGEST_DIVISOR = 20_000  # above this, float32 cannot show that a divisor is a whole number


@dataclass(frozen=True)
class Counts:
    """The numbers of elements over which the ranks take their means."""

    table: Vector  # by rank, then by micro-batch
    site: str


@dataclass(frozen=True)
class _Term:
    """One position in the backward pass, by rank and then by micro-batch."""

    terms: list[list[LossTerm]]

    def _table(self, name: str) -> Vector:
        return np.array([[getattr(term, name) for term in own] for own in self.terms], dtype=np.float64)

    @functools.cached_property
    def nonzero(self) -> Vector:
        return self._table("nonzero")

    @functools.cached_property
    def weight(self) -> Vector:
        return self._table("weight")

    @functools.cached_property
    def total(self) -> Vector:
        return self._table("total")

    @functools.cached_property
    def distance(self) -> int:
        """A rank with no element at all has no say."""
        return max((term.distance for own in self.terms for term in own if term.nonzero), default=0)

    @property
    def from_scalar(self) -> bool:
        return self.terms[0][0].from_scalar

    @property
    def is_near(self) -> bool:
        """Whether it shows the loss's own weights, and nothing of the model yet."""
        return self.from_scalar or not self.distance

    @property
    def share(self) -> Vector:
        """How much of a mean over its elements the loss holds. An operator that ends in a scalar may take the mean."""
        return np.where(self.from_scalar & (self._table("distance") > 0), self.weight, self.weight * self.nonzero)

    def counts(self, table: Vector) -> Counts:
        return Counts(table, self.terms[0][0].site)


def _terms(steps: Sequence[Step]) -> dict[tuple[int, int], _Term]:
    """Return the terms that all ranks have, by micro-batch and position. Micro-batch -1 stands for all together."""
    runs = [step.micro_batches for step in steps]
    found = {}
    if len(set(map(len, runs))) == 1:
        everything = range(len(runs[0]))
        for number, chosen in [(-1, everything), *((each, [each]) for each in everything if len(everything) > 1)]:
            positions = [set(run[each].terms) for run in runs for each in chosen]
            for position in sorted(set.intersection(*positions)) if positions else ():
                found[number, position] = _Term([[run[each].terms[position] for each in chosen] for run in runs])
    return found


def _spread(table: Vector) -> float:
    """Return the largest relative difference between two ranks, leaving zeros out."""
    columns = (column[column > 0] for column in table.reshape(len(table), -1).T)
    return max((float(np.ptp(column) / column.max()) for column in columns if len(column)), default=0.0)


def _weighs_by_count(term: _Term) -> bool | None:
    """Say whether unequal weights are one over each rank's own count. Equal ones show nothing."""
    weights = np.where(term.nonzero > 0, term.weight, 0)
    if _spread(weights) <= _EQUAL:
        return None
    shares = weights * term.nonzero
    return min(_spread(shares), _spread(shares.sum(axis=1))) <= min(_SMOOTHED, _spread(weights) / 4)


def unequal_counts(step: Comparison) -> Counts | None:
    """Find a term in which each rank weighs its elements by one over their number, and those numbers differ."""
    trial = step.trial
    for key, term in _terms(step.ranks).items():
        if not _weighs_by_count(term):
            continue
        # Chance can do that at one step, and not at most.
        alike = (trial.at(index) for index in range(max(0, step.index - 8), min(trial.in_step, step.index + 8)))
        others = (_terms(own).get(key) for own in alike if own[0].optimizer == step.ranks[0].optimizer)
        shown = [said for other in others if other and (said := _weighs_by_count(other)) is not None]
        if 4 * sum(shown) >= 3 * len(shown) and _adds_up(step, key[0], term):
            return term.counts(term.nonzero)
    return None


def _joined_terms(step: Comparison, micro_batch: int) -> Iterator[_Term]:
    """One device's positions need not be the ranks': its script may leave out a factor of 1."""
    terms = _terms([step.joined]) if step.joined else {}
    return (term for (number, _), term in terms.items() if number == micro_batch)


def _adds_up(step: Comparison, micro_batch: int, term: _Term) -> bool:
    """Counts of samples or tokens add up on one device, and counts of pairs do not."""
    joined = [each.nonzero.sum() for each in _joined_terms(step, micro_batch)] if step.joined_is_exact else []
    return not joined or term.nonzero.sum() in joined


def has_sample_weights(step: Comparison) -> bool:
    """Say whether the elements of a term have weights of their own, which add up to the same on every rank."""
    return any(term.distance == 1 and _spread(term.total) <= 4 * _EQUAL for term in _terms(step.ranks).values())


def counts_of_one_device(step: Comparison) -> Counts | None:
    """Find unequal counts whose sum one device divides by, where the ranks' weights alone do not show them."""
    close = functools.partial(np.allclose, rtol=step.floor, atol=0)
    weighted = has_sample_weights(step)
    for (number, _), term in _terms(step.ranks).items():
        joined = [each for each in _joined_terms(step, number) if each.total.size == term.total.shape[1]]
        counts, divisors = term.nonzero, step.ranks[0].loss_scale / term.weight
        if not weighted and term.distance and _spread(counts) > _EQUAL:
            mean = (counts * term.total).sum(axis=0) / counts.sum(axis=0)
            if (term.from_scalar or not close(mean, term.total.mean(axis=0))) and any(
                (each.nonzero == counts.sum(axis=0)).all() and close(each.total, mean) for each in joined
            ):
                return term.counts(counts)
        whole = divisors.max() < _LARGEST_DIVISOR and np.allclose(divisors, divisors.round(), rtol=_EQUAL, atol=0)
        adds_up = any(close(step.ranks[0].loss_scale / each.weight, divisors.sum(axis=0)) for each in joined)
        if not (weighted or term.distance) and whole and _spread(divisors) > _EQUAL and adds_up:
            return term.counts(divisors.round())
    return None


def counts_in(step: Comparison, weights: Vector) -> Counts | None:
    """Find counts of which these weights of the ranks are the shares, as when each divides its gradient afterwards."""
    by_rank = weights.reshape(len(step.ranks), -1).mean(axis=1)
    for (number, _), term in _terms(step.ranks).items():
        counts = term.nonzero.sum(axis=1)
        if number < 0 and np.ptp(counts) and np.abs(by_rank - counts / counts.mean()).max() < np.ptp(by_rank) / 100:
            return term.counts(term.nonzero)
    return None


def weighs_elements_alike(step: Comparison) -> bool:
    """Say whether each element of the loss was seen to weigh the same on every rank, which no mean of means does."""
    terms = _terms(step.ranks)
    for number, micro_batch in enumerate(step.ranks[0].micro_batches):
        key = number if len(step.ranks[0].micro_batches) > 1 else -1
        near = [term for (own, _), term in terms.items() if own == key and term.is_near]
        tops = [term for term in near if term.from_scalar]
        if not tops or len(tops) < sum(term.from_scalar for term in micro_batch.terms.values()):
            return False
        if any(term.distance and np.ptp(term.nonzero) for term in tops):  # one operator, which may take a mean
            return False
        if uneven := [term for term in near if _spread(np.where(term.nonzero > 0, term.weight, 0)) > _EQUAL]:
            # Each rank may split one weight among several terms in its own way, as mixup does.
            shares = np.sum([term.share for term in uneven], axis=0)
            if any(np.ptp(term.nonzero) for term in uneven) or _spread(shares) > step.floor:
                return False
    return bool(step.ranks[0].micro_batches)


def weighs_terms_as_one_device(step: Comparison) -> bool:
    """Say whether each term of the ranks' losses has, on average, the weight that one of one device's has."""
    joined = [float(term.share.sum()) for term in _joined_terms(step, -1)]
    near = [term for (number, _), term in _terms(step.ranks).items() if number < 0 and term.is_near]
    # What spreads a scalar over the elements of a sum grows with the batch.
    sizes = [
        [term.share.sum() / len(step.ranks), term.share.sum() if term.from_scalar and not term.distance else 0]
        for term in near
    ]
    return bool(near) and all(
        np.isclose(np.array(each)[:, None], joined, rtol=step.floor, atol=0).any() for each in sizes
    )


def has_unequal_counts(step: Comparison) -> bool:
    return any(term.is_near and np.ptp(term.nonzero, axis=0).any() for term in _terms(step.ranks).values())


def loss_weights(step: Comparison) -> list[float]:
    """Return for each term how many means over its elements the ranks' losses hold, on average."""
    scale = step.ranks[0].loss_scale
    near = (term for term in _terms(step.ranks).values() if term.is_near)
    return [float(term.share.sum(axis=1).mean()) / scale for term in near]


def divisors(step: Step) -> list[float]:
    """Return what each sum in the first micro-batch's loss is divided by."""
    terms = step.micro_batches[0].terms.values() if step.micro_batches else ()
    return [step.loss_scale / term.weight for term in terms if term.weight and (term.from_scalar or not term.distance)]
