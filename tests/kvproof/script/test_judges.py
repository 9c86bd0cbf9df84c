"""Each judge on made-up recordings: one that it accepts, and ones with a mistake that it names."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.script.judges.finding import NeedsSolos
from kvproof.script.recording import Ending, Epoch, Event, Schedule, Step, Trace, Trial

from .recordings import INIT, STEPS, mean, notes, result, sketches, trial_of, verdict

GRADIENT, NOT_JUDGED = "equivalence.gradient", ("error", "gradients-not-judged")


def weighted(own):
    return np.average(own, axis=0, weights=np.arange(len(own)) + 30)


def root_of_mean(own):
    """The gradient of an RMSE. At the first step the ranks' losses are so close that it looks like a mean of means."""
    losses = 1 + np.outer(np.arange(len(own)), [0.002, *[0.05] * (STEPS - 1)])
    return mean(own * (losses / np.sqrt(mean(losses**2)))[..., None])


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize(
    ("on_ranks", "on_one", "due"),
    [
        (mean, mean, ("pass", None)),
        (lambda own: mean(own) * (1 + 1e-6), mean, ("pass", None)),
        (lambda own: mean(own) * (1 + 1e-3), mean, ("fail", "gradient-factor")),
        (lambda own: own.sum(axis=0), mean, ("fail", "gradient-factor")),
        (lambda own: mean(own) / len(own), mean, ("fail", "gradient-factor")),
        (lambda own: own[0], mean, ("fail", "missing-reduction")),
        (lambda own: mean(own)[:, ::-1].copy(), mean, ("fail", "gradient-differs")),
        (lambda own: mean(own) * np.nan, mean, ("fail", "gradient-differs")),
        (mean, lambda own: mean(own) * np.nan, NOT_JUDGED),
        (weighted, mean, ("fail", "wrong-weighting")),
        (mean, weighted, ("fail", "mean-of-means")),
        (mean, lambda own: own.sum(axis=0), ("warn", "summed-loss")),
        (lambda own: mean(own) / len(own), lambda own: own.sum(axis=0), ("fail", "gradient-factor")),
        (mean, lambda own: np.tanh(mean(own)), ("warn", "batch-coupled-loss")),
        (mean, root_of_mean, ("warn", "batch-coupled-loss")),
        (mean, lambda own: own[0], ("warn", "batch-coupled-loss")),  # the hardest samples are all one rank's
    ],
)
def test_a_gradient_gets_its_cause(devices, on_ranks, on_one, due):
    assert verdict(GRADIENT, trial_of(devices, on_ranks, on_one)) == due


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("curved", "counts", "joined", "due"),
    [
        (False, (8, 8), 16, ("fail", "mean-of-means")),  # the counts are inside a normalised mask
        (True, (8, 8), 16, ("warn", "batch-coupled-loss")),  # the logarithm of a mean
        (True, (6, 10), 16, ("fail", "mean-of-means")),  # in a term beside the curved one
        (False, (6.3, 10.5), 16.8, ("warn", "class-weighted-loss")),
    ],
)
def test_weights_that_look_like_counts_are_told_by_the_loss(precision, curved, counts, joined, due):
    def uneven(own):
        return np.average(own, axis=0, weights=[3, 5])

    trial = trial_of(2, mean, uneven, precision=[precision], curved=curved, joint={"divisors": [[joined]]})
    assert verdict(GRADIENT, dividing_by(counts, trial)) == due


def dividing_by(counts, trial):
    for rank, count in zip(trial.ranks, counts, strict=True):
        rank.steps = [replace(step, divisors=[[count]]) for step in rank.steps]
    return trial


@pytest.mark.parametrize(("joined", "due"), [(16, ("fail", "mean-of-means")), (70, ("warn", "batch-coupled-loss"))])
def test_counts_of_samples_add_up_and_counts_of_pairs_do_not(joined, due):
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"divisors": [[joined]]})
    assert verdict(GRADIENT, dividing_by((6, 10), trial)) == due


def test_a_masked_mean_of_means_is_found_below_the_floor_of_16_bits():
    trial = trial_of(2, mean, weighted, precision=["bfloat16"], joint={"divisors": [[61]]})
    assert verdict(GRADIENT, dividing_by((30, 31), trial)) == ("fail", "mean-of-means")


def test_in_16_bits_one_step_that_looks_like_unseen_counts_is_no_failure():
    def uneven_at_step_2(own):
        result = mean(own)
        result[1] = np.average(own[:, 1], axis=0, weights=[3, 5])
        return result

    assert verdict(GRADIENT, trial_of(2, mean, uneven_at_step_2, precision=["bfloat16"]))[0] == "warn"


def test_a_random_coefficient_is_no_count():
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"divisors": [[1e6]]})
    assert verdict(GRADIENT, dividing_by((1e6, 1), trial)) == ("warn", "batch-coupled-loss")


@pytest.mark.parametrize(
    ("counts", "divisors", "due"),
    [
        ((8, 8), (8, 8), ("pass", None)),
        ((6, 10), (6, 10), ("fail", "mean-of-means")),
        ((6, 10), (4, 4), ("pass", None)),  # the mean over targets is only logged
    ],
)
def test_unequal_targets_are_a_mean_of_means_without_a_faithful_replay(counts, divisors, due):
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"forward_gap": 0.4})
    for rank, count in zip(trial.ranks, counts, strict=True):
        rank.steps = [replace(step, counted=[count]) for step in rank.steps]
    assert verdict(GRADIENT, dividing_by(divisors, trial)) == due


def test_a_factor_is_reported_with_its_step_parameter_and_line():
    def bias_doubled_from_step_3(own):
        result = mean(own)
        result[2:, 40:] *= 2
        return result

    found = result(GRADIENT, trial_of(2, bias_doubled_from_step_3, mean, solos=False, sites={"backward": "t.py:9"}))
    assert found.where == "step 3, bias, t.py:9"
    assert found.message == "the gradient of bias is 2 x due, the device count"
    assert "float32, measured spread" in found.due


def test_an_unexplained_difference_asks_for_each_ranks_replay():
    with pytest.raises(NeedsSolos):
        result(GRADIENT, trial_of(2, mean, weighted, solos=False))


def test_a_replay_that_cannot_repeat_itself_widens_no_tolerance():
    trial = trial_of(2, lambda own: own.sum(axis=0), mean, noise=1.0)
    assert verdict(GRADIENT, trial)[0] == "fail"


def test_an_unfaithful_replay_is_no_alarm_and_no_plain_pass():
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"forward_gap": 0.4})
    assert "rank by rank" in notes(GRADIENT, dividing_by((8, 8), trial))
    assert verdict(GRADIENT, replace(trial, solos=[Trace(), Trace()])) == NOT_JUDGED


@pytest.mark.parametrize(
    ("divisors", "expected"),
    [
        ([[8], [8]], ("pass", None)),
        ([[1.7, 8], [3.2, 8]], ("pass", None)),  # a coefficient that each rank draws
        ([[31], [17]], NOT_JUDGED),
        ([[4, 31], [4, 17]], NOT_JUDGED),
        ([[], []], NOT_JUDGED),  # the counts may be inside a normalised mask
    ],
)
def test_rank_by_rank_passes_only_where_equal_counts_rule_out_a_mean_of_means(divisors, expected):
    trial = replace(trial_of(2, mean, mean), joint=Trace())
    for rank, own in zip(trial.ranks, divisors, strict=True):
        rank.steps = [replace(step, divisors=[own]) for step in rank.steps]
    assert verdict(GRADIENT, trial) == expected


@pytest.mark.parametrize(("replayed", "due"), [(2, NOT_JUDGED), (5, NOT_JUDGED), (6, ("pass", None))])
def test_every_step_must_be_replayed(replayed, due):
    trial = replace(trial_of(2, mean, mean), solos=[Trace(), Trace()])
    del trial.joint.steps[replayed:]
    assert verdict(GRADIENT, trial) == due


def test_each_optimizer_must_be_judged():
    trial = replace(trial_of(2, mean, mean), solos=[Trace(), Trace()])
    for rank in trial.ranks:
        rank.steps[-1].optimizer = 1
    assert verdict(GRADIENT, trial) == NOT_JUDGED


def test_one_tipped_relu_is_no_alarm():
    def tipped_at_step_2(own):
        result = mean(own)
        result[1, 5] += 0.02
        return result

    assert verdict(GRADIENT, trial_of(2, mean, tipped_at_step_2)) == ("pass", None)


@pytest.mark.parametrize(("precision", "due"), [("bfloat16", "pass"), ("float32", "fail")])
def test_the_tolerance_follows_the_lowest_precision(precision, due):
    trial = trial_of(2, lambda own: mean(own) * 1.004, mean, precision=[precision])
    assert verdict(GRADIENT, trial)[0] == due


@pytest.mark.parametrize(
    ("part", "index", "check", "cause"),
    [
        ("weights", 0, "replicas.start", "start-apart"),
        ("weights", 3, "replicas.drift", "weights-drift"),
        ("state", 3, "replicas.drift", "state-drift"),
    ],
)
def test_replicas_that_part_are_named_with_the_rank(part, index, check, cause):
    trial = trial_of(3, mean, mean, weights=sketches(np.ones(48)), state=sketches(np.ones(48)))
    assert verdict(check, trial) == ("pass", None)
    setattr(trial.ranks[2].steps[index], part, sketches(np.r_[np.ones(40), np.full(8, 1.0001)]))
    found = result(check, trial)
    assert (found.cause, found.where.split(", ")[1], found.seen[:6]) == (cause, "bias", "rank 2")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"weights": sketches(np.zeros(48))}, "weights-drift"), ({"rates": [2]}, "learning-rate-drift")],
)
def test_replicas_are_compared_after_an_epoch_that_was_ended_early(change, cause):
    trial = replace(trial_of(2, mean, mean, weights=sketches(np.ones(48)), rates=[1]), steps=STEPS - 1)
    trial.ranks[1].steps[-1] = replace(trial.ranks[1].steps[-1], **change)
    found = result("replicas.drift", trial)
    assert (found.verdict, found.cause) == ("fail", cause)
    assert "step 6 (the first epoch was ended early)" in found.where
    assert (result(GRADIENT, trial)).message.startswith("5 steps match one device")


def test_a_gradient_that_parts_in_the_second_epoch_is_found():
    trial = replace(trial_of(2, mean, mean), steps=STEPS - 1)
    trial.ranks[1].steps[-1].gradient["bias"] = np.ones(8).tobytes()
    found = result(GRADIENT, trial)
    assert (found.verdict, found.cause, found.where) == ("fail", "missing-reduction", "step 6, bias")


def linear(step):
    return 1 - step / 200


@pytest.mark.parametrize(
    ("rate", "samples", "due"),
    [
        (linear, 8, "pass"),
        (lambda step: 4 * linear(step), 8, "pass"),  # scaled by the world size
        (lambda step: linear(step) * (1 + 3 * step / 20), 8, "pass"),  # warming up to that
        (lambda step: linear(4 * step), 8, "pass"),  # the same by samples
        (lambda step: linear(4 * step), 2, "fail"),  # the global batch is one device's
        (lambda step: linear(step / 4), 8, "fail"),
    ],
)
def test_a_schedule_keeps_its_pace_in_steps_or_in_samples(rate, samples, due):
    def run(function, count, rows):
        return Trace(
            steps=[Step(rates=[function(s)], samples=rows) for s in range(count)], ending=Ending(how="stopped")
        )

    trial = Trial(steps=20, alone=run(linear, 80, 8), ranks=[run(rate, 20, samples)] * 4, joint=run(linear, 20, 8))
    assert verdict("counts.schedule", trial)[0] == due


@pytest.mark.parametrize(
    ("rate", "due"),
    [
        (linear, []),
        (lambda step: linear(4 * step), [("fail", "param_groups[1]")]),
        (lambda _: 0.0, [("warn", "param_groups[1]")]),
    ],
)
def test_every_parameter_group_keeps_its_pace(rate, due):
    def run(function):
        return Trace(steps=[Step(rates=[0.1, function(step)], samples=8) for step in range(40)])

    trial = Trial(steps=20, alone=run(linear), ranks=[run(rate)] * 2, joint=run(linear))
    assert [(found.verdict, found.where[-15:]) for found in [result("counts.schedule", trial)] if found.cause] == due


@pytest.mark.parametrize(("length", "due"), [(150, "pass"), (300, "fail")])
def test_a_schedule_that_spans_one_devices_run_must_span_the_ranks(length, due):
    def run(batches, t_max):
        steps = [Step(rates=[1.0], schedules=[Schedule(steps=s, lengths={"T_max": t_max})]) for s in range(STEPS)]
        return Trace(steps=steps, epochs=[Epoch(site="", complete=True, batches=batches, planned_epochs=3)])

    assert verdict("counts.schedule", Trial(steps=STEPS, alone=run(100, 300), ranks=[run(50, length)] * 2))[0] == due


def test_a_hang_shows_each_ranks_stack_and_last_collective():
    trial = trial_of(2, mean, mean)
    for rank, (line, collective) in zip(trial.ranks, [(40, "barrier"), (33, "allreduce")], strict=True):
        rank.ending = Ending(how="hung", stack=[f"train.py:{line} in main"], communicating=True)
        rank.last_collective = collective
    found = result("protocol.completion", trial)
    assert found.cause == "hang"
    assert "rank 0 waits at train.py:40 in main (steps taken: 6; last collective: barrier)" in found.seen
    assert "rank 1 waits at train.py:33 in main (steps taken: 6; last collective: allreduce)" in found.seen


@pytest.mark.parametrize(
    ("how", "micro", "due"),
    [("stopped", 1, ("fail", "crash")), ("stopped", 2, ("pass", None)), ("crashed", 1, ("pass", None))],
)
def test_a_crash_after_a_short_epoch_counts_if_one_device_survives_it(how, micro, due):
    trial = replace(trial_of(2, mean, mean), cut_alone=Trace(steps=[Step(micro=micro)] * STEPS, ending=Ending(how=how)))
    trial.ranks[0] = replace(trial.ranks[0], events=[*INIT, Event(what="epoch-cut")], ending=Ending(how="crashed"))
    assert verdict("protocol.completion", trial) == due


@pytest.mark.parametrize(("site", "due"), [("t.py:7", ("error", "script-crashed")), ("t.py:9", ("fail", "crash"))])
def test_a_crash_at_the_line_where_one_device_crashes_is_no_failure(site, due):
    trial = trial_of(2, mean, mean)
    trial.alone.ending = Ending(how="crashed", error="worker 4711 exited", site="t.py:7")
    trial.ranks[0].ending = Ending(how="crashed", error="worker 4712 exited", site=site)
    assert verdict("protocol.completion", trial) == due


def test_a_script_that_joins_no_group_is_an_error():
    trial = trial_of(2, mean, mean)
    trial.ranks = [replace(rank, events=[]) for rank in trial.ranks]
    assert verdict("protocol.completion", trial) == ("error", "world-size-ignored")


@pytest.mark.parametrize(("steps", "due"), [((0, 0, 0), "pass"), ((0, 1, 2), "fail")])
def test_a_group_made_at_every_step_is_a_repeated_init(steps, due):
    events = INIT + [Event(what="group", site="train.py:20", step=step) for step in steps]
    assert verdict("init.once", Trial(steps=3, alone=Trace(), ranks=[Trace(events=events)] * 2))[0] == due
