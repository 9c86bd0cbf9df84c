"""The words that a failure is put into: on arrays made by hand, then on planted faults."""

import numpy as np
import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.judges import judge
from kvproof.checks.judges.compare import factor, mismatch, read_pattern, world_sizes
from kvproof.checks.judges.timeline import moments
from kvproof.checks.training_plan import TrainingPlan, with_any_schedule
from kvproof.guest import Layout
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec, Optimizer
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play
from kvproof.oracle.error_bounds import Ball
from kvproof.oracle.expected import Expected
from kvproof.oracle.training import Mutation

PARTS = np.random.RandomState(0).randint(1, 1000, (3, 2, 16)).astype(float)  # by rank, device and element
SUM = PARTS.sum(axis=(0, 1))
EARLIER = np.arange(16.0)
DUE = Expected(
    Ball.of(SUM, 24),
    parts=[(f"rank {rank}, device {device}", PARTS[rank, device]) for rank in range(3) for device in range(2)],
    lookalikes=[("the key's value before this round", EARLIER)],
)


def with_tail(tail):
    return np.concatenate([SUM[: -len(tail)], tail])


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (2 * SUM, "2 x expected, which equals the device count"),
        (SUM / 3, "1/3 of expected, which equals the worker count"),
        (6 * SUM, "6 x expected, which equals the replica count"),
        (1.5 * SUM, "1.5 x expected"),
        (SUM - PARTS[2].sum(axis=0), "rank 2's contribution is missing"),
        (SUM - PARTS[1, 0], "rank 1, device 0's contribution is missing"),
        (SUM + PARTS[0].sum(axis=0), "rank 0's contribution was counted twice"),
        (PARTS[1].sum(axis=0), "only rank 1 contributed"),
        (PARTS[0].sum(axis=0) + PARTS[1, 0], "only the first 3 of 6 arrays were summed"),
        (with_tail(PARTS[0, 0, -3:]), "the last 3 elements were not summed"),
        (with_tail([0.0]), "the last element was not summed"),
        (with_tail([1.0, 2.0]), "the last 2 elements were wrong"),
        (EARLIER, "it is the key's value before this round"),
        (0 * SUM, "it is all zeros"),
        (with_tail([np.inf]), "it overflowed"),
        (with_tail([np.nan]), "it is not a number"),
        (SUM.astype("float16"), "it is right but for the last bits, as if it had passed through a narrower dtype"),
        (SUM[::-1], ""),
        (np.concatenate([[SUM[0] - PARTS[2, 1, 0]], SUM[1:]]), ""),  # one element that fits is a coincidence
        (SUM[:5], ""),
    ],
)
def test_a_wrong_sum_is_put_into_words_or_left_alone(seen, words):
    assert read_pattern(seen, DUE, world_sizes(Layout(6), workers=3)) == words


def test_values_that_differ_in_the_last_bits_are_shown_with_all_their_digits():
    wrong = mismatch(np.array([0.75 + 2.0**-40]), Ball.of([0.75], 52))
    assert (wrong.actual, wrong.expected) == ("0.75000000000090949", "0.75 exactly")


def test_a_factor_that_several_counts_share_names_them_all():
    assert (
        factor(2 * SUM, SUM, world_sizes(Layout(4), 2))
        == "2 x expected, which equals the device count or the worker count"
    )


CONTEXT = CheckContext(Capabilities(features=frozenset({"factor_schedule"})), 1, 1)
PLANTED = {
    "4 x expected, which equals the device count": ("count-per-device", "counts.updates[adam,on-worker]"),
    "each step counts as 4, the device count": ("count-per-device", "counts.schedule[factor,on-worker]"),
    "the gradient is 4 x expected, which equals the device count": (
        "gradient-summed-twice",
        "equivalence.step[sgd,on-worker]",
    ),
    "rank 2's contribution is missing": ("last-rank-left-out", "equivalence.step[sgd,on-store]"),
    "the last 3 elements were not summed": ("tail-not-summed", "aggregation.large"),
    "one step behind the schedule": ("schedule-one-step-behind", "counts.schedule[factor,on-store]"),
    "the schedule advanced on the skipped step": ("schedule-advances-on-skip", "counts.skips[last-replica,on-store]"),
    "micro-batch 1 of 3 is missing": ("later-windows-lose-a-pass", "equivalence.accumulation[3,on-store]"),
    "it was divided by the last step's batch size": ("servers-keep-first-settings", "flags.batch_size[on-store]"),
    "the update count started again": ("counts-tied-to-device", "resume.other_devices[on-store]"),
    "it is the first step after a checkpoint was loaded": ("padding-ignored-on-resize", "resume.resized[on-store]"),
    "the samples that pad the last batch are counted in the loss": ("padding-counted-in-metric", "metrics.evaluation"),
    "it is the start value that rank 1 offered": ("broadcast-returns-own-value", "replicas.broadcast[broadcast]"),
}


@pytest.mark.parametrize("words", PLANTED)
def test_a_planted_fault_is_named_for_what_it_is(under_fault, words):
    assert under_fault(*PLANTED[words])[0].pattern == words


def test_a_failure_names_the_first_step_key_and_replica_and_plots_the_steps(under_fault):
    result, _ = under_fault("schedule-one-step-behind", "counts.schedule[factor,on-store]")
    assert result.where == "step 2, weights of 'first', replica 0"
    first, *later = zip(result.series.seen, result.series.due, strict=True)
    assert first[0] == first[1] and len(later) >= 2 and all(seen != due for seen, due in later)


def test_a_schedule_that_a_checkpoint_lost_is_named():
    schedule = with_any_schedule(CONTEXT, "adam")
    plan = TrainingPlan(CONTEXT)
    plays = [CONTEXT.play(plan.scenario(schedule, plan.train(3), ops.Save("a"), ops.Restart("a"), plan.train(2)))]
    walk = list(moments(plays, [History()], CONTEXT.offer, Mutation(forgets="schedule")))
    steps = [moment for moment in walk if moment.updates]
    rates = [moment.updates[0].learning_rate for moment in steps]
    assert rates[3:] == rates[:2] != rates[1:3]
    weights = {
        Place(moment.operation, moment.step, 0, "weights"): [{n: w.mid for n, w in moment.updates[0].weights.items()}]
        for moment in steps
    }
    finding = judge(plays, [History(weights)], CONTEXT.offer)
    assert finding.pattern == "after the load, the learning rate is that of update 1 again"


def _plotted(operations, weights):
    """Judge one weight whose distance from 8 halves at each step, given its value by operation and step."""
    weight = ops.Parameter("w", ArraySpec((1,)), targets=(8, 8))
    scenario = ops.TrainingScenario((weight,), Optimizer("sgd", {"learning_rate": 0.5}), operations)
    seen = {Place(*at, 0, "weights"): [{"w": np.float32([value])}] for at, value in weights.items()}
    finding = judge([Play(1, 1, scenario)], [History(seen)], Capabilities())
    return finding.where.partition(",")[0], finding.series.steps, finding.series.seen


BATCH = ops.Batch((0,))
TWO_STEPS = ops.Train((((BATCH,),),) * 2)


def test_a_plot_numbers_its_steps_as_the_finding_does_where_some_were_not_observed():
    operations = (ops.RunOut(((BATCH,) * 3,)), TWO_STEPS)
    assert _plotted(operations, {(0, 0): 7, (1, 0): 1, (1, 1): 2}) == ("step 4", [3, 4, 5], [7, 1, 2])


@pytest.mark.parametrize(
    ("before", "after", "plot"),
    [
        ((7, 7.5), (1, 2), ("step 3", [1, 2, 3, 4], [4, 6, 1, 2])),
        ((7, 1), (7, 7.5), ("step 4", [1, 2, 3, 4], [4, 6, 7, 1])),
    ],
)
def test_a_plot_of_a_run_that_goes_back_to_a_checkpoint_has_each_step_once(before, after, plot):
    operations = (TWO_STEPS, ops.Save("a"), TWO_STEPS, ops.Restart("a"), TWO_STEPS)
    places = [(operation, step) for operation in (0, 2, 4) for step in (0, 1)]
    assert _plotted(operations, dict(zip(places, (4, 6, *before, *after), strict=True))) == plot
