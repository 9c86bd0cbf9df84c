"""Reads from the gradients nearest to the loss what each rank's loss is a mean over.

All of it goes by values, so it holds however the loss is written.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvproof.guest.protocol.events import LossTerm
from kvproof.script.judges.comparison import Comparison, Vector
from kvproof.script.step import MicroBatch, Step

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
    """Say whether each rank divides weights of its elements by their sum. Soft targets add up alike by themselves."""
    for term in _terms(step.ranks).values():
        in_one_operator = term.from_scalar and np.allclose(term.total, term.weight, rtol=4 * _EQUAL, atol=0)
        if (
            term.distance == 1
            and _spread(term.total) <= 4 * _EQUAL
            and (in_one_operator or _spread(term.weight) > _EQUAL)
        ):
            return True
    return False


def takes_pairs(step: Comparison) -> bool:
    """Say whether one device's loss has a term with far more elements than the ranks' together, as one of pairs has."""
    ranks = max(
        (term.nonzero.sum() for (number, _), term in _terms(step.ranks).items() if number < 0 and term.distance < 2),
        default=0,
    )
    return any(term.distance < 2 and term.nonzero.sum() > 1.5 * ranks > 0 for term in _joined_terms(step, -1))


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


def _is_near(term: LossTerm) -> bool:
    """Say whether a term shows the loss's own weights, and nothing of the model yet."""
    return term.nonzero > 0 and (term.from_scalar or not term.distance)


def _share(term: LossTerm) -> float:
    """Return how much of a mean over its elements the loss holds. An operator that makes a scalar may take the mean."""
    return term.weight if term.distance else term.weight * term.nonzero


def _weigh_alike(ranks: Sequence[MicroBatch], rounding: float) -> bool:
    near = [list(filter(_is_near, own.terms.values())) for own in ranks]
    # Each rank may split one weight among several terms in its own way, as mixup does.
    shares = {term.nonzero: np.zeros(len(ranks)) for own in near for term in own}
    for rank, own in enumerate(near):
        for term in own:
            shares[term.nonzero][rank] += _share(term)
    uneven = {count for count, each in shares.items() if np.ptp(each) > rounding * each.max()}
    rest = [[term for term in own if term.nonzero in uneven] for own in near]
    if not all(near) or any(term.distance for own in rest for term in own):
        return False
    weights = [np.array([term.weight for term in own]) for own in near]
    return all(
        np.isclose(term.weight, each, rtol=_EQUAL, atol=0).any() for own in rest for term in own for each in weights
    )


def weighs_elements_alike(step: Comparison) -> bool:
    """Say whether each element of the loss was seen to weigh the same on every rank, which no mean of means does."""
    runs = [own.micro_batches for own in step.ranks]
    if len(set(map(len, runs))) > 1 or not runs[0]:
        return False
    return all(_weigh_alike(ranks, step.floor) for ranks in zip(*runs, strict=True))


@dataclass(frozen=True)
class Summand:
    """A part of the loss that is reduced to a scalar by itself."""

    sizes: list[float]  # how many means over its elements it comes to, at each operator that shows that
    has_unequal_counts: bool

    def has(self, size: float, rounding: float) -> bool:
        return bool(np.isclose(self.sizes, size, rtol=2 * rounding, atol=0).any())


def summands(runs: Sequence[Step], *, times: float = 1.0) -> list[Summand]:
    """Return the parts of the loss, on average over these ranks, and added up over micro-batches that are alike."""
    terms = _terms(runs)
    chains: dict[int, list[_Term]] = {}
    for (number, _), term in terms.items():
        if number < 0 and any(_is_near(each) for own in term.terms for each in own):
            chains.setdefault(term.terms[0][0].summand, []).append(term)
    found = []
    for chain in chains.values():
        # The first of several only spreads the scalar over a sum, whose divisor comes next.
        totals = [
            sum(_share(each) for own in term.terms for each in own if each.nonzero) for term in chain[1:] or chain
        ]
        sizes = [times * total / len(runs) / runs[0].loss_scale for total in totals]
        found.append(Summand(sizes, any(np.ptp(term.nonzero, axis=0).any() for term in chain)))
    return found


def weighs_as_the_baseline(step: Comparison, runs: Sequence[Step], reduction: float = 1.0) -> bool:
    """Say whether each part of the loss has the weight in the gradient that it has when one device runs by itself."""
    steps = step.trial.baseline.steps[: step.index + 1]
    baseline = [each for each in steps if each.optimizer == step.ranks[0].optimizer][-1:]
    actual, expected = summands(runs, times=reduction), summands(baseline) if baseline else []
    if not actual or len(actual) != len(expected):
        return False
    return all(
        any(own.has(size, step.floor) for size in other.sizes) for own, other in zip(actual, expected, strict=True)
    )


def divisors(step: Step) -> list[float]:
    """Return what each sum in the first micro-batch's loss is divided by."""
    terms = (term for own in step.micro_batches[:1] for term in own.terms.values())
    return [step.loss_scale / term.weight for term in terms if _is_near(term)]
