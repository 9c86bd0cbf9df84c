"""The oracle's hand-written backward pass, against differences of its own loss and against float32's rounding."""

import numpy as np
import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.network_plan import NetworkPlan
from kvproof.guest import features, recipes
from kvproof.model.offer import Capabilities
from kvproof.oracle import network
from kvproof.oracle.error_bounds import Ball, contract

OFFER = Capabilities(features=frozenset([*features.ASSUMED, *features.DECLARED]))


def passes(loss, forms, seed=0):
    plan = NetworkPlan(CheckContext(OFFER, 1, 1, seed))
    plan.forms = forms or plan.forms
    scenario = plan.network(loss=loss, ignores=loss == "cross_entropy")
    texts = recipes.texts(scenario, range(8))

    def run(weights, bits):
        held = {name: Ball.of(each, bits) for name, each in weights.items()}
        return network.gradients(scenario.network, held, texts, [1.0] * 8, devices=1, exact=True)

    return {each.name: recipes.make(each.start).astype(float) for each in scenario.parameters}, run


@pytest.mark.parametrize("loss", ["linear", "mse", "huber", "cross_entropy", "log_softmax"])
def test_each_gradient_is_the_slope_of_the_loss(loss):
    weights, run = passes(loss, ["norm", "mlp", "experts", "gain"])
    random = np.random.default_rng(0)
    weights = {name: each + random.normal(0, 0.1, each.shape) for name, each in weights.items()}
    for name, gradient in run(weights, 52)[0].items():
        nudge = random.normal(0, 1e-6, gradient.mid.shape)
        above, below = (run(weights | {name: weights[name] + sign * nudge}, 52)[1].mid for sign in (1, -1))
        assert (above - below) / 2 == pytest.approx((gradient.mid * nudge).sum(), rel=1e-5, abs=1e-12), name


@pytest.mark.parametrize("seed", range(5))
def test_the_first_gradients_are_exact_and_none_is_zero(seed):
    weights, run = passes("linear", None, seed)
    for name, gradient in run(weights, 24)[0].items():
        assert gradient.unit is not None and gradient.mid.any(), name


@pytest.mark.parametrize("seed", range(5))
def test_a_bound_holds_float32_results_and_little_else(seed):
    random = np.random.default_rng(seed)
    x, w = (random.normal(0, 2, shape).astype(np.float32) for shape in ((16, 8), (8, 8)))
    product = contract("nw,hw->nh", Ball.of(x, 24), Ball.of(w, 24))
    halves = x[:, :3] @ w[:, :3].T + x[:, 3:] @ w[:, 3:].T
    for ball, actual in ((product, halves), (product.exp(), np.exp(halves)), (product.exp().log(), halves)):
        assert (np.abs(actual - ball.mid) <= ball.radius).all()
        assert (ball.radius < 1e-3 * (1 + np.abs(ball.mid))).all()


def test_a_slope_is_open_where_rounding_decides_the_sign():
    slope = Ball(np.array([-1.0, 1e-9, 1.0]), 1e-6, 24).step()
    assert (slope.mid - slope.radius).tolist() == [0, 0, 1] and (slope.mid + slope.radius).tolist() == [0, 1, 1]


def test_an_endless_bound_stays_endless_and_so_fails_nothing():
    product = Ball(np.array([1.0, 2.0]), np.inf, 24) * Ball.of([0.0, 1.0], 24)
    assert product.radius.tolist() == [np.inf, np.inf]
