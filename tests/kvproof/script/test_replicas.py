"""The judges of the replicas."""

import numpy as np
import pytest
from msgspec.structs import replace

from .recordings import STEPS, mean, result, sketches, trial_of, verdict

GRADIENT, NOT_JUDGED = "equivalence.gradient", ("error", "gradients-not-judged")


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


@pytest.mark.parametrize(("apart", "expected"), [(range(1), "pass"), (range(STEPS), "warn"), (range(1, STEPS), "pass")])
def test_unused_weights_that_start_apart_only_warn_and_only_if_they_stay_so(apart, expected):
    trial = trial_of(2, mean, mean, weights=sketches(np.ones(48)), unused_weights={"ema": np.ones(8).tobytes()})
    for index in apart:
        trial.ranks[1].steps[index].unused_weights = {"ema": np.zeros(8).tobytes()}
    assert [verdict(check, trial)[0] for check in ("replicas.start", "replicas.drift")] == [expected, "pass"]
