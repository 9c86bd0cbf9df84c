"""The judge of a script's state, on made-up logs."""

import numpy as np
import pytest

from kvproof.guest.protocol.script import Occurrence
from kvproof.guest.protocol.state import MeanReduced, StateOverwritten, StatePiece, StateSeen, StateUsed

from .recordings import STEPS, mean, notes, result, trial_of, verdict

CHECK = "replicas.state"
FEEDS = ("feeds", "feeds-unreduced")
CARRIED = ("carried", "carried-unreduced")
MEANS = np.random.default_rng(0).normal(1.0, size=(2, STEPS, 5))  # by rank and step
GLOBAL = MEANS.mean(axis=0)


def average_of(statistics):
    values = [np.zeros(5)]
    for each in statistics[:-1]:
        values.append(0.9 * values[-1] + 0.1 * each)
    return values


def with_state(on_ranks, on_one=None, *, kind="buffer", uses=FEEDS, origins=("pooled",)):
    """Each run keeps a moving average of the statistics that are given for it."""
    trial = trial_of(2, mean, mean)
    runs = [*zip(trial.ranks, on_ranks, strict=True), *([] if on_one is None else [(trial.joined_replay, on_one)])]
    for trace, statistics in runs:
        for step, value in enumerate(average_of(statistics)):
            piece = StatePiece(kind, [5], "float32", value.tobytes(), origins=list(origins), site="train.py:9")
            trace.log.append(StateSeen(step, {"centre": piece}, []))
        trace.log += [StateUsed(how, ["centre"]) for how in uses]
    return trial


def test_a_pass_counts_both_relations():
    assert result(CHECK, with_state([GLOBAL] * 2, GLOBAL)).compared == {
        "values against the other ranks": STEPS,
        "updates against one device": STEPS - 1,
    }


def test_a_pass_without_a_replay_says_so():
    assert "no replay could show" in notes(CHECK, with_state([GLOBAL] * 2))


@pytest.mark.parametrize(
    ("options", "due"),
    [
        ({}, ("fail", "local-state")),
        ({"kind": "variable", "uses": (*FEEDS, *CARRIED, "applied", "input")}, ("fail", "local-state")),
        ({"kind": "weight", "origins": ()}, ("fail", "stale-copy")),
        ({"kind": "shadow", "origins": (), "uses": ("computed-with",)}, ("fail", "stale-copy")),
        ({"kind": "shadow", "origins": (), "uses": ()}, ("skip", None)),  # only rank 0 uses it
        ({"uses": CARRIED}, ("skip", None)),  # a meter
        ({"uses": ("feeds",)}, ("skip", None)),  # counts for a later all-reduce
        ({"origins": ("local",)}, ("skip", None)),
        ({"kind": "variable"}, ("skip", None)),  # made anew from each batch
        ({"kind": "variable", "uses": (*FEEDS, *CARRIED, "input")}, ("skip", None)),  # an environment's
        ({"kind": "variable", "uses": (*FEEDS, *CARRIED), "origins": ("pooled", "stored")}, ("skip", None)),
    ],
)
def test_ranks_may_differ_only_in_what_training_does_not_use_as_state(options, due):
    assert verdict(CHECK, with_state(MEANS, GLOBAL, **options)) == due


@pytest.mark.parametrize("on_one", [GLOBAL, None])
def test_a_broadcast_does_not_hide_local_updates(on_one):
    trial = with_state([MEANS[0]] * 2, on_one)
    for step, value in enumerate(average_of(MEANS[1])):
        trial.ranks[1].log.append(StateOverwritten(step, {"centre": value.tobytes()}))
    assert verdict(CHECK, trial) == ("fail", "local-state")


@pytest.mark.parametrize(
    ("on_ranks", "due"), [(2 * GLOBAL, ("fail", "state-factor")), (MEANS.max(axis=0), ("warn", "state-differs"))]
)
def test_ranks_that_agree_are_held_against_one_device(on_ranks, due):
    assert verdict(CHECK, with_state([on_ranks] * 2, GLOBAL, origins=("reduced",))) == due


@pytest.mark.parametrize(("factor", "due"), [(1, ("pass", None)), (2, ("fail", "state-factor"))])
def test_summed_means_need_no_replay(factor, due):
    trial = with_state([factor * GLOBAL] * 2)
    for trace, means in zip(trial.ranks, MEANS, strict=True):
        trace.log += [MeanReduced(step, "train.py:8", 1, 5, each.tobytes()) for step, each in enumerate(means)]
    assert verdict(CHECK, trial) == due


def test_state_that_could_not_be_read_is_no_pass():
    trial = with_state([GLOBAL] * 2, GLOBAL)
    trial.ranks[1].events = [Occurrence("state-unseen", detail="RuntimeError()")]
    assert verdict(CHECK, trial) == ("error", "state-not-judged")
