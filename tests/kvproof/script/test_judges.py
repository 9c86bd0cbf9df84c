"""The arithmetic of the gradient's judge, on made-up gradients. test_event_logs.py has real ones."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.guest.protocol.events import LossTerm
from kvproof.script.judges.finding import NeedsRankReplays
from kvproof.script.recording import Trace
from kvproof.script.step import MicroBatch

from .recordings import STEPS, mean, mean_over, notes, result, trial_of, verdict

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
        (mean, lambda own: own.sum(axis=0), ("warn", "summed-loss")),
        (lambda own: mean(own) / len(own), lambda own: own.sum(axis=0), ("fail", "gradient-factor")),
        (mean, lambda own: np.tanh(mean(own)), ("warn", "batch-coupled-loss")),
        (mean, root_of_mean, ("warn", "batch-coupled-loss")),
        (mean, lambda own: own[0], ("warn", "batch-coupled-loss")),  # the hardest samples are all one rank's
    ],
)
def test_a_gradient_gets_its_cause(devices, on_ranks, on_one, due):
    assert verdict(GRADIENT, trial_of(devices, on_ranks, on_one)) == due


def dividing_by(counts, trial):
    for run, count in zip([*trial.ranks, trial.joined_replay], [*counts, sum(counts)], strict=True):
        run.steps = [replace(step, micro_batches=mean_over(count), samples=4) for step in run.steps]
    return trial


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_mean_of_means_is_found_below_the_floor_of_16_bits_too(devices, precision):
    trial = trial_of(devices, mean, weighted, precision=[precision])
    assert verdict(GRADIENT, dividing_by(range(30, 30 + devices), trial)) == ("fail", "mean-of-means")


def test_in_16_bits_one_step_that_looks_like_unseen_counts_is_no_failure():
    def uneven_at_step_2(own):
        result = mean(own)
        result[1] = np.average(own[:, 1], axis=0, weights=[3, 5])
        return result

    assert verdict(GRADIENT, trial_of(2, mean, uneven_at_step_2, precision=["bfloat16"]))[0] == "warn"


def test_a_factor_is_reported_with_its_step_parameter_and_line():
    def bias_doubled_from_step_3(own):
        result = mean(own)
        result[2:, 40:] *= 2
        return result

    found = result(GRADIENT, trial_of(2, bias_doubled_from_step_3, mean, solos=False, sites={"backward": "t.py:9"}))
    assert found.where == "step 3, bias, t.py:9"
    assert found.message == "the gradient of bias is 2 x the expected one, the device count"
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


def mirrored(devices, passes, size):
    """A script that refuses one device, with a mean reduction. Each pass's loss is `size` times a mean, if it shows."""
    trial = trial_of(devices, mean, mean, joint={"micro": passes, "micro_expected": passes})
    terms = {1: LossTerm(1, 8, size / 8, size, from_scalar=True)} if size else {}
    for run in trial.ranks:
        for index, step in enumerate(run.steps):
            part = {name: (np.frombuffer(each) / passes).tobytes() for name, each in step.gradient.items()}
            batches = [MicroBatch(loss=1.0, terms=terms, gradient=part)] * passes
            run.steps[index] = replace(step, micro=passes, micro_batches=batches)
    return replace(trial, mirrored=True, baseline=Trace())


def test_a_mirrored_step_whose_loss_shows_no_size_is_not_judged():
    assert verdict(GRADIENT, mirrored(2, 1, 1.0)) == ("pass", None)
    assert verdict(GRADIENT, mirrored(2, 1, 0.0)) == NOT_JUDGED


def test_a_factor_that_the_accumulation_cancels_is_said_to_be_unseen_and_is_found_at_another_count():
    assert "Check it with another --devices" in notes(GRADIENT, mirrored(2, 2, 2 / 2))
    assert "another --devices" not in notes(GRADIENT, mirrored(2, 1, 1.0))
    assert verdict(GRADIENT, mirrored(3, 2, 3 / 2)) == ("warn", "gradient-factor")
