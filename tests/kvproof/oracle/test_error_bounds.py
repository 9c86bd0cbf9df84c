"""A ball must hold every result that honest rounding can give, and must not be much wider than that."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from kvproof.oracle.error_bounds import PRECISION, Ball, joined, total

NARROW = ["float16", "float32"]


def holds(ball, values):
    return bool((np.abs(np.asarray(values, dtype=np.float64) - ball.mid) <= ball.radius).all())


def sample(seed, dtype, shape):
    return np.random.default_rng(seed).normal(0, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_sum_holds_every_order_of_addition(dtype):
    terms = sample(1, dtype, (4, 2000))
    ball = total([Ball.of(term, PRECISION[dtype]) for term in terms])
    errors = []
    for a, b, c, d in itertools.permutations(terms):
        for result in (a + b + c + d, (a + b) + (c + d)):
            assert holds(ball, result)
            errors.append(np.max(np.abs(result - ball.mid) / ball.radius))
    assert max(errors) > 0.3  # the bound is nearly reached


@pytest.mark.parametrize("dtype", NARROW)
def test_a_mean_holds_whether_the_division_comes_first_or_last(dtype):
    terms, third = sample(2, dtype, (3, 2000)), np.dtype(dtype).type(1 / 3)
    ball = Ball.of(terms, PRECISION[dtype]).total(divided_by=3)
    a, b, c = terms
    for result in ((a + b + c) / 3, a / 3 + b / 3 + c / 3, a * third + b * third + c * third):
        assert holds(ball, result)


def test_a_stack_adds_up_as_its_terms_do():
    terms = [Ball.of(term, 24).inexact(2) for term in sample(3, "float32", (5, 7))]
    stacked = joined([term.take(np.newaxis) for term in terms]).total(divided_by=5)
    one_by_one = total(terms, divided_by=5)
    np.testing.assert_allclose(stacked.mid, one_by_one.mid, rtol=1e-14)
    np.testing.assert_allclose(stacked.radius, one_by_one.radius, rtol=1e-14)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_formula_holds_its_value_in_narrow_arithmetic(dtype):
    x, y = sample(4, dtype, (2, 2000))
    bx, by = (Ball.of(each, PRECISION[dtype]) for each in (x, y))
    assert holds((bx * by - bx) / (by * by + 1.0).sqrt(), (x * y - x) / np.sqrt(y * y + 1))


def test_small_whole_numbers_stay_exact():
    values = [3, -17, 250, 41]
    ball = total([Ball.of([float(value)], 11) for value in values], divided_by=4) * 0.125
    assert (ball.radius, Fraction(ball.mid[0])) == (0, Fraction(sum(values), 32))


@pytest.mark.parametrize(("largest", "exact"), [(2047, True), (2048, False)])
def test_a_sum_is_exact_only_while_it_fits_the_type(largest, exact):
    assert ((Ball.of([float(largest)], 11) + 1.0).unit is not None) == exact


def test_dividing_by_what_may_be_zero_has_no_bound():
    assert np.isinf((Ball.of([1.0], 24) / Ball(np.array([1e-9]), 1e-8, 24)).radius).all()
