"""Each judge on made-up recordings: one that it accepts, and ones with a mistake that it names."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.script.judges import completion, data, gradient, lifecycle, replicas, schedule
from kvproof.script.judges.finding import NeedsSolos
from kvproof.script.recording import Ending, Epoch, Event, Schedule, Step, Trace, Trial

STEPS = 6
INIT = [Event(what="init", site="train.py:3")]


def sketches(vector):
    return {"weight": vector[:40].tobytes(), "bias": vector[40:].tobytes()}


def trace(gradients, **fields):
    return Trace(steps=[Step(gradient=sketches(each), **fields) for each in gradients], events=INIT)


def trial_of(devices, on_ranks, on_one, *, solos=True, noise=1e-7, joint=None, **fields):
    """`on_ranks` and `on_one` turn the ranks' own gradients, by rank then step, into the gradient of each run."""
    rng = np.random.default_rng(devices)
    own = rng.normal(size=(devices, STEPS, 48))
    due = on_one(own)
    return Trial(
        steps=STEPS,
        alone=trace(due),
        ranks=[trace(on_ranks(own), **fields) for _ in range(devices)],
        joint=trace(due, **{"micro_due": 1, **(joint or {})}),
        nudged=trace(due + noise * rng.normal(size=due.shape)),
        solos=[trace(each) for each in own] if solos else [],
    )


def mean(own):
    return own.mean(axis=0)


def weighted(own):
    return np.average(own, axis=0, weights=np.arange(len(own)) + 30)


def root_of_mean(own):
    """The gradient of an RMSE. At the first step the ranks' losses are so close that it looks like a mean of means."""
    losses = 1 + np.outer(np.arange(len(own)), [0.002, *[0.05] * (STEPS - 1)])
    return mean(own * (losses / np.sqrt(mean(losses**2)))[..., None])


def verdict(judge, trial):
    first = next(judge(trial))
    return first.verdict, first.cause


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
        (mean, lambda own: mean(own) * np.nan, ("pass", None)),  # rank by rank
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
    assert verdict(gradient.judge, trial_of(devices, on_ranks, on_one)) == due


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
    assert verdict(gradient.judge, dividing_by(counts, trial)) == due


def dividing_by(counts, trial):
    for rank, count in zip(trial.ranks, counts, strict=True):
        rank.steps = [replace(step, divisors=[[count]]) for step in rank.steps]
    return trial


@pytest.mark.parametrize(("joined", "due"), [(16, ("fail", "mean-of-means")), (70, ("warn", "batch-coupled-loss"))])
def test_counts_of_samples_add_up_and_counts_of_pairs_do_not(joined, due):
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"divisors": [[joined]]})
    assert verdict(gradient.judge, dividing_by((6, 10), trial)) == due


def test_a_masked_mean_of_means_is_found_below_the_floor_of_16_bits():
    trial = trial_of(2, mean, weighted, precision=["bfloat16"], joint={"divisors": [[61]]})
    assert verdict(gradient.judge, dividing_by((30, 31), trial)) == ("fail", "mean-of-means")


def test_in_16_bits_one_step_that_looks_like_unseen_counts_is_no_failure():
    def uneven_at_step_2(own):
        result = mean(own)
        result[1] = np.average(own[:, 1], axis=0, weights=[3, 5])
        return result

    assert verdict(gradient.judge, trial_of(2, mean, uneven_at_step_2, precision=["bfloat16"]))[0] == "warn"


def test_a_random_coefficient_is_no_count():
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"divisors": [[1e6]]})
    assert verdict(gradient.judge, dividing_by((1e6, 1), trial)) == ("warn", "batch-coupled-loss")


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
    assert verdict(gradient.judge, dividing_by(divisors, trial)) == due


def test_a_factor_is_reported_with_its_step_parameter_and_line():
    def bias_doubled_from_step_3(own):
        result = mean(own)
        result[2:, 40:] *= 2
        return result

    found = next(gradient.judge(trial_of(2, bias_doubled_from_step_3, mean, solos=False, sites={"backward": "t.py:9"})))
    assert found.where == "step 3, bias, t.py:9"
    assert found.message == "the gradient of bias is 2 x due, the device count"
    assert "float32, measured spread" in found.due


def test_an_unexplained_difference_asks_for_each_ranks_replay():
    with pytest.raises(NeedsSolos):
        list(gradient.judge(trial_of(2, mean, weighted, solos=False)))


def test_a_replay_that_cannot_repeat_itself_widens_no_tolerance():
    trial = trial_of(2, lambda own: own.sum(axis=0), mean, noise=1.0)
    assert verdict(gradient.judge, trial)[0] == "fail"


def test_an_unfaithful_replay_is_no_alarm_and_no_plain_pass():
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"forward_gap": 0.4})
    assert "rank by rank" in next(gradient.judge(trial)).note
    assert verdict(gradient.judge, replace(trial, solos=[Trace(), Trace()])) == ("skip", None)


@pytest.mark.parametrize(("replayed", "due"), [(2, "skip"), (3, "pass")])
def test_most_steps_must_be_judged(replayed, due):
    trial = replace(trial_of(2, mean, mean), solos=[Trace(), Trace()])
    del trial.joint.steps[replayed:]
    assert verdict(gradient.judge, trial) == (due, None)


def test_each_optimizer_must_be_judged():
    trial = replace(trial_of(2, mean, mean), solos=[Trace(), Trace()])
    for rank in trial.ranks:
        rank.steps[-1].optimizer = 1
    assert verdict(gradient.judge, trial) == ("skip", None)


def test_one_tipped_relu_is_no_alarm():
    def tipped_at_step_2(own):
        result = mean(own)
        result[1, 5] += 0.02
        return result

    assert verdict(gradient.judge, trial_of(2, mean, tipped_at_step_2)) == ("pass", None)


@pytest.mark.parametrize(("precision", "due"), [("bfloat16", "pass"), ("float32", "fail")])
def test_the_tolerance_follows_the_lowest_precision(precision, due):
    trial = trial_of(2, lambda own: mean(own) * 1.004, mean, precision=[precision])
    assert verdict(gradient.judge, trial)[0] == due


@pytest.mark.parametrize(
    ("part", "index", "judge", "cause"),
    [
        ("weights", 0, replicas.judge_start, "start-apart"),
        ("weights", 3, replicas.judge_drift, "weights-drift"),
        ("state", 3, replicas.judge_drift, "state-drift"),
    ],
)
def test_replicas_that_part_are_named_with_the_rank(part, index, judge, cause):
    trial = trial_of(3, mean, mean, **{part: sketches(np.ones(48))})
    assert verdict(judge, trial) == ("pass", None)
    setattr(trial.ranks[2].steps[index], part, sketches(np.r_[np.ones(40), np.full(8, 1.0001)]))
    found = next(judge(trial))
    assert (found.cause, found.where.split(", ")[1], found.seen[:6]) == (cause, "bias", "rank 2")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"weights": sketches(np.zeros(48))}, "weights-drift"), ({"rates": [2]}, "learning-rate-drift")],
)
def test_replicas_are_compared_after_an_epoch_that_was_ended_early(change, cause):
    trial = replace(trial_of(2, mean, mean, weights=sketches(np.ones(48)), rates=[1]), steps=STEPS - 1)
    trial.ranks[1].steps[-1] = replace(trial.ranks[1].steps[-1], **change)
    found = next(replicas.judge_drift(trial))
    assert (found.verdict, found.cause) == ("fail", cause)
    assert "step 6 (the first epoch was ended early)" in found.where
    assert next(gradient.judge(trial)).message.startswith("5 steps match one device")


def test_a_gradient_that_parts_in_the_second_epoch_is_found():
    trial = replace(trial_of(2, mean, mean), steps=STEPS - 1)
    trial.ranks[1].steps[-1].gradient["bias"] = np.ones(8).tobytes()
    found = next(gradient.judge(trial))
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
    assert verdict(schedule.judge, trial)[0] == due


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
    assert [(found.verdict, found.where[-15:]) for found in schedule.judge(trial) if found.cause] == due


@pytest.mark.parametrize(("length", "due"), [(150, "pass"), (300, "fail")])
def test_a_schedule_that_spans_one_devices_run_must_span_the_ranks(length, due):
    def run(batches, t_max):
        steps = [Step(rates=[1.0], schedules=[Schedule(steps=s, lengths={"T_max": t_max})]) for s in range(STEPS)]
        return Trace(steps=steps, epochs=[Epoch(site="", complete=True, batches=batches, planned_epochs=3)])

    assert verdict(schedule.judge, Trial(steps=STEPS, alone=run(100, 300), ranks=[run(50, length)] * 2))[0] == due


def served(*epochs, **fields):
    fields |= {"site": "train.py:7", "complete": True, "fingerprint": 1, "largest_batch": 4}
    listed = [Epoch(number=n, order=list(own), samples=list(own), **fields) for n, own in enumerate(epochs, 1)]
    return Trace(steps=[Step(samples=4)], epochs=listed, events=INIT)


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ([range(0, 51), range(51, 101)], None),
        ([range(0, 51), [*range(51, 101), 0]], None),  # padded to the ranks
        ([range(0, 52), [*range(52, 101), 0, 1, 2]], None),  # padded to whole batches
        ([range(0, 48), range(48, 96)], None),  # the last short batch is dropped
        ([range(101), range(101)], "samples-repeated"),
        ([range(101), range(100, -1, -1)], "samples-repeated"),
        ([range(0, 51), range(40, 91)], "samples-repeated"),
        ([range(0, 25), range(50, 75)], "samples-dropped"),
        ([[*range(22), 0, 1], [*range(50, 72), 50, 51]], "samples-dropped"),
        ([range(0, 44), range(44, 88)], "samples-dropped"),
    ],
)
def test_an_epoch_serves_each_sample_once_but_for_padding(shards, cause):
    trial = Trial(steps=1, alone=served(range(101)), ranks=[served(shard) for shard in shards])
    assert next(data.judge_coverage(trial)).cause == cause


@pytest.mark.parametrize(
    ("shards", "on_one", "on_ranks", "cause"),
    [
        ([range(100), range(100)], Step(samples=4), Step(samples=2), None),
        ([range(100), range(100)], Step(samples=8), Step(samples=4), None),  # two views of each sample
        ([range(50), range(50, 100)], Step(samples=4), Step(samples=2), "samples-dropped"),
        ([range(50), range(50, 100)], Step(samples=4, micro=2), Step(samples=4, micro=2), None),
        ([range(100), range(99, -1, -1)], Step(samples=4, micro=2), Step(samples=4, micro=2), "samples-repeated"),
    ],
)
def test_ranks_that_slice_their_batches_must_load_them_all(shards, on_one, on_ranks, cause):
    ranks = [replace(served(shard), steps=[on_ranks]) for shard in shards]
    trial = Trial(steps=1, alone=replace(served(range(100)), steps=[on_one]), ranks=ranks)
    assert next(data.judge_coverage(trial)).cause == cause


@pytest.mark.parametrize(
    ("size", "fields", "due", "noted"),
    [
        (100, [[1, 7], [2, 7]], "warn", False),  # augmented inputs, and the same labels
        (100, [[1, 7], [2, 8]], "pass", True),
        (50, [[1, 7], [2, 7]], "pass", False),  # shards of a stream that is sorted by label
    ],
)
def test_a_stream_that_is_as_long_on_each_rank_as_on_one_device_is_doubted(size, fields, due, noted):
    def streamed(contents, fields):
        epoch = Epoch(site="", complete=True, largest_batch=4, contents=list(contents), fields=fields)
        return Trace(steps=[Step(samples=4)], epochs=[epoch])

    ranks = [streamed(range(1000 * rank, 1000 * rank + size), own) for rank, own in enumerate(fields, 1)]
    found = next(data.judge_coverage(Trial(steps=1, alone=streamed(range(100), fields[0]), ranks=ranks)))
    assert (found.verdict, "would not be seen" in found.note) == (due, noted)


def test_only_a_shuffled_order_must_change():
    def judged(first, second, **fields):
        return verdict(data.judge_order, Trial(steps=1, alone=Trace(), ranks=[served(first, second, **fields)] * 2))

    one, other = (np.random.default_rng(seed).permutation(20).tolist() for seed in (0, 1))
    assert judged(one, other, shuffles=True) == judged(range(20), range(20)) == ("pass", None)
    assert judged(one, one, shuffles=True) == ("fail", "same-order")
    assert judged(one, one) == ("warn", "same-order")


def test_a_hang_shows_each_ranks_stack_and_last_collective():
    trial = trial_of(2, mean, mean)
    for rank, (line, collective) in zip(trial.ranks, [(40, "barrier"), (33, "allreduce")], strict=True):
        rank.ending = Ending(how="hung", stack=[f"train.py:{line} in main"], communicating=True)
        rank.last_collective = collective
    found = next(completion.judge(trial))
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
    assert verdict(completion.judge, trial) == due


def test_a_script_that_joins_no_group_is_an_error():
    trial = trial_of(2, mean, mean)
    trial.ranks = [replace(rank, events=[]) for rank in trial.ranks]
    assert verdict(completion.judge, trial) == ("error", "world-size-ignored")


@pytest.mark.parametrize(("steps", "due"), [((0, 0, 0), "pass"), ((0, 1, 2), "fail")])
def test_a_group_made_at_every_step_is_a_repeated_init(steps, due):
    events = INIT + [Event(what="group", site="train.py:20", step=step) for step in steps]
    assert verdict(lifecycle.judge, Trial(steps=3, alone=Trace(), ranks=[Trace(events=events)] * 2))[0] == due
