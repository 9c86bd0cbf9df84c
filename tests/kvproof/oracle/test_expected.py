"""The oracle against plainer routes: fractions, and numbers worked out on paper."""

from fractions import Fraction

import numpy as np
import pytest

from kvproof.guest import recipes
from kvproof.guest.layout import Layout
from kvproof.guest.protocol import store_scenario as store
from kvproof.guest.protocol import training_scenario as training
from kvproof.guest.protocol.operations import ArraySpec, Meet, Optimizer, Schedule
from kvproof.model.errors import CannotTell
from kvproof.model.offer import Capabilities, Conventions
from kvproof.oracle.error_bounds import Ball
from kvproof.oracle.optimizers import Rule, Slot, compress
from kvproof.oracle.store import interpret
from kvproof.oracle.training import Model, Mutation

WEIGHT = training.Parameter("w", ArraySpec((1,), low=2, high=2))


def target(sample):
    return Fraction(float(recipes.targets(0, WEIGHT, [sample])[0, 0]))


def weights_after(windows, optimizer, **conventions):
    scenario = training.TrainingScenario((WEIGHT,), optimizer, (training.Train(windows),))
    model = Model(
        scenario,
        Capabilities(conventions=Conventions(**conventions)),
        Layout(n := len(windows[0][0])),
        n,
        {},
        Mutation(),
    )
    return [model.step(window, len(windows[0]))[0].weights["w"] for window in windows]


def one_pass(*batches):
    return tuple(training.Batch(samples) for samples in batches)


def test_momentum_decay_and_a_schedule_follow_exact_fractions():
    windows = tuple((one_pass((4 * n, 4 * n + 1), (4 * n + 2, 4 * n + 3)),) for n in range(3))
    optimizer = Optimizer("sgd", {"learning_rate": 0.25, "momentum": 0.5, "wd": 0.25}, Schedule("factor"))
    weight, velocity = Fraction(2), Fraction(0)
    for step, expected in enumerate(weights_after(windows, optimizer)):
        gradient = weight - sum(map(target, range(4 * step, 4 * step + 4))) / 4 + weight / 4
        velocity = velocity / 2 + gradient / 4 / 2**step
        weight -= velocity
        assert (Fraction(expected.mid[0]), expected.radius) == (weight, 0)


@pytest.mark.parametrize("weighting", ["sample", "batch"])
def test_uneven_batches_are_weighted_as_declared(weighting):
    (expected,) = weights_after(
        ((one_pass((0,), (1, 2, 3)),),), Optimizer("sgd", {"learning_rate": 1}), weighting=weighting
    )
    rest = target(1) + target(2) + target(3)
    mean = (target(0) + rest) / 4 if weighting == "sample" else (target(0) + rest / 3) / 2
    assert expected.mid[0] == pytest.approx(float(mean), rel=1e-12)


def test_adam_matches_two_steps_worked_on_paper():
    rule = Rule(Optimizer("adam", {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.0}), Capabilities())
    slot = rule.apply(Slot(Ball.of([0.0], 24)), Ball.of([2.0], 24), 1.0)
    slot = rule.apply(slot, Ball.of([-4.0], 24), 1.0)
    # m = -1.5 over 0.75, and v = 4.75 over 0.4375
    assert slot.weight.mid[0] == pytest.approx(-1 + 2 / (4.75 / 0.4375) ** 0.5, rel=1e-12)
    assert 0 < slot.weight.radius[0] < 1e-5


def test_an_option_with_no_declared_default_cannot_be_judged():
    with pytest.raises(CannotTell, match="adam's beta1 is unset"):
        Rule(Optimizer("adam"), Capabilities()).apply(Slot(Ball.of([0.0], 24)), Ball.of([1.0], 24), 1.0)


def test_compression_keeps_what_it_did_not_send():
    sent, residual = compress(Ball.of([3.0, -9.0, 1.0], 24), Ball.of([2.0, 0.0, 0.0], 24), 4.0)
    assert (sent.mid.tolist(), residual.mid.tolist()) == ([4, -4, 0], [1, -5, 1])


def rank(value, *, before=(), after=()):
    return (
        store.Create("a", ArraySpec((1,), low=value, high=value)),
        store.Call("init", (0,), (("a",),)),
        store.SetOptimizer(Optimizer("sgd", {"learning_rate": 1.0})),
        *before,
        store.Call("pushpull", (0,), (("a",),), (("a",),)),
        store.Read("a"),
        *after,
    )


@pytest.mark.parametrize(("asynchronous", "expected"), [(False, [-5, -5]), (True, [0, -5])])
def test_a_store_starts_from_rank_0_and_applies_rounds_or_single_pushes(asynchronous, expected):
    turns = ({"after": [Meet()]}, {"before": [Meet()]}) if asynchronous else ({}, {})
    scenario = store.StoreScenario((rank(100, **turns[0]), rank(5, **turns[1])))
    readings = interpret(scenario, Capabilities(asynchronous=asynchronous)).readings
    assert [readings[place].expected.value.mid[0] for place in sorted(readings, key=lambda place: place[1])] == expected


def test_ranks_that_wait_for_each_other_are_not_a_legal_scenario():
    with pytest.raises(CannotTell, match="wait for each other"):
        interpret(store.StoreScenario((rank(1), rank(2)[:3])), Capabilities())


def test_recipes_give_the_numbers_that_stored_scenarios_rely_on():
    first = [-11, 17, -41, 21, -34]
    assert recipes.make(ArraySpec((5,), seed=7, low=-50, high=50)).tolist() == first
    long = recipes.make(ArraySpec((40_000,), seed=7, low=-50, high=50))
    assert np.array_equal(long[:5], first) and not np.array_equal(long[:16_384], long[16_384:32_768])
    many = training.Parameter("w", ArraySpec((4,)))
    assert recipes.targets(3, many, [70, 0]).tolist() == [[12, 17, 12, 12], [20, 23, 15, 10]]
