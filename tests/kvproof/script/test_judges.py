"""Each judge on made-up recordings: one that it accepts, and ones with a mistake that it names."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.script.judges.finding import NeedsRankReplays
from kvproof.script.recording import Trace

from .recordings import STEPS, mean, notes, result, trial_of, verdict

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
    with pytest.raises(NeedsRankReplays):
        result(GRADIENT, trial_of(2, mean, weighted, solos=False))


def test_a_replay_that_cannot_repeat_itself_widens_no_tolerance():
    trial = trial_of(2, lambda own: own.sum(axis=0), mean, noise=1.0)
    assert verdict(GRADIENT, trial)[0] == "fail"


def test_an_unfaithful_replay_is_no_alarm_and_no_plain_pass():
    trial = trial_of(2, mean, lambda own: np.tanh(mean(own)), joint={"forward_gap": 0.4})
    assert "rank by rank" in notes(GRADIENT, dividing_by((8, 8), trial))
    assert verdict(GRADIENT, replace(trial, rank_replays=[Trace(), Trace()])) == NOT_JUDGED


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
    trial = replace(trial_of(2, mean, mean), joined_replay=Trace())
    for rank, own in zip(trial.ranks, divisors, strict=True):
        rank.steps = [replace(step, divisors=[own]) for step in rank.steps]
    assert verdict(GRADIENT, trial) == expected


@pytest.mark.parametrize(("replayed", "due"), [(2, NOT_JUDGED), (5, NOT_JUDGED), (6, ("pass", None))])
def test_every_step_must_be_replayed(replayed, due):
    trial = replace(trial_of(2, mean, mean), rank_replays=[Trace(), Trace()])
    del trial.joined_replay.steps[replayed:]
    assert verdict(GRADIENT, trial) == due


def test_each_optimizer_must_be_judged():
    trial = replace(trial_of(2, mean, mean), rank_replays=[Trace(), Trace()])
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
