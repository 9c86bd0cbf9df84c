"""The judges of the update and of loss scalers, on made-up logs. corpus/updates.toml has real scripts."""

import numpy as np
import pytest

from kvproof.guest.protocol.events import Backward, Collective, Update
from kvproof.guest.protocol.updates import Scaled, ScaleUpdated, Stepped, Unscaled
from kvproof.script.judges.loss_scaling import NeedsScalerProbe
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

from .recordings import STEPS, notes, result, sketches, verdict

UPDATE = "equivalence.update"
GRADIENTS = np.random.default_rng(0).normal(size=(STEPS, 48))


def logged(events):
    trace = Trace()
    for event in events:
        trace.add(event)
    return trace


def run(move=lambda index, change: change, *, state=0.0, **fields):
    """Each step starts from the same weights in all runs, as in a replay."""
    events = []
    for index, gradient in enumerate(GRADIENTS):
        before = np.full(48, 1.0 + index)
        after = before + move(index, -0.1 * gradient)
        kept = sketches(np.full(48, state * index))
        end = {"held": ["weight", "bias"], "settings": {"lr": [0.1]}, "handed": ["lr"], **fields}
        events += [
            Backward(),
            Update(gradient=sketches(gradient), weights=sketches(before), state=kept, micro_expected=1),
            Stepped(index, "Own", before=sketches(before), after=sketches(after), **end),
        ]
    return logged(events)


def trial(*ranks):
    return Trial(steps=STEPS, baseline=run(), ranks=list(ranks), joined_replay=run(), perturbed_replay=run())


def on_both(move=lambda index, change: change, **fields):
    return trial(run(move, **fields), run(move, **fields))


def test_a_pass_counts_the_updates_and_a_note_those_left_out():
    found = on_both()
    found.joined_replay = run(left_out=3)
    assert result(UPDATE, found).compared == {"updates": STEPS}
    assert "3 weights of 2^20 elements" in notes(UPDATE, found)


@pytest.mark.parametrize(
    ("factor", "cause"), [(2, "update-factor"), (0.5, "update-factor"), (0, "update-lost"), (1.01, "update-differs")]
)
def test_a_wrong_update_is_named(factor, cause):
    assert verdict(UPDATE, on_both(lambda _, change: factor * change)) == ("fail", cause)


def test_a_rate_that_makes_up_for_a_sum_is_no_mistake():
    assert verdict(UPDATE, on_both(lambda _, change: 2 * change, settings={"lr": [0.05]})) == ("pass", None)


def test_a_setting_that_the_replay_cannot_be_given_leaves_a_warning():
    found = on_both(lambda _, change: 2 * change, settings={"lr": [0.1], "trust": [2.0]})
    found.joined_replay = run(settings={"lr": [0.1], "trust": [1.0]})
    assert verdict(UPDATE, found) == ("warn", "update-factor")


def test_one_small_difference_is_not_counted_and_one_large_one_fails():
    small = on_both(lambda index, change: change * (1 + 0.01 * (index == 2)))
    assert result(UPDATE, small).compared == {"updates": STEPS - 1}
    assert "1 of 6 steps were not judged" in notes(UPDATE, small)
    assert verdict(UPDATE, on_both(lambda index, change: change * (1 + 0.3 * (index == 2))))[0] == "fail"


def test_ranks_that_part_in_the_last_step_fail():
    parting = run(lambda index, change: change * (1 + 0.01 * (index == STEPS - 1)))
    assert verdict(UPDATE, trial(run(), parting)) == ("fail", "update-differs")


def test_an_update_that_rounding_could_hide_is_no_pass():
    found = on_both(lambda _, change: 1.1 * change)
    found.perturbed_replay = run(lambda _, change: 1.1 * change)
    assert verdict(UPDATE, found) == ("skip", None)


@pytest.mark.parametrize(("site", "expected"), [("train.py:9", ("pass", None)), ("", ("fail", "state-drift"))])
def test_state_may_be_shared_out_by_a_step_that_communicates(site, expected):
    assert verdict("replicas.drift", trial(*(run(state=n, communicates=site) for n in (1.0, 2.0)))) == expected


def scaled(scale, *, leaks=False, then=None, early=True):
    """`then` says whether the rank steps after the provoked overflow, and what its next scale is."""
    reduction = [Collective("allreduce", inside="backward")] if early else []
    events = []
    for gradient in GRADIENTS[: 3 if then else STEPS]:
        update = Update(gradient=sketches(gradient / (scale if leaks else 1)))
        events += [Scaled("", scale, 1.0), *reduction, Backward(), Unscaled(""), update, ScaleUpdated("")]
        events.insert(-1, Stepped(len([each for each in events if isinstance(each, Update)]) - 1, stock=True))
    if then:
        events += [Scaled("", scale, 1.0, provoked=True), *reduction, Backward(), Unscaled("")]
        events += [*[Update(gradient=sketches(GRADIENTS[3]))] * then[0], ScaleUpdated(""), Scaled("", then[1], 1.0)]
    return logged(events)


@pytest.mark.parametrize(
    ("options", "first", "expected"),
    [
        ({}, (False, 8.0), ("pass", None)),
        ({"leaks": True}, (False, 8.0), ("fail", "loss-scale-leaks")),
        ({}, (True, 16.0), ("fail", "skip-not-unanimous")),
        ({}, (False, 16.0), ("fail", "skip-not-unanimous")),
        ({"early": False}, (False, 16.0), ("pass", None)),  # unequal scales are divided out before the reduction
    ],
)
def test_a_loss_scaler_is_judged_from_its_probe(options, first, expected):
    found = trial(scaled(64.0, **options), scaled(64.0, **options))
    with pytest.raises(NeedsScalerProbe):
        verdict(UPDATE, found)
    found.scaler_probe = [scaled(16.0, then=then, **options) for then in (first, (False, 8.0))]
    assert verdict(UPDATE, found) == expected
