"""The judges of crashes, hangs and process groups."""

import pytest
from msgspec.structs import replace

from kvproof.guest.protocol.script import Change, Ending, Occurrence
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

from .recordings import INIT, STEPS, mean, result, trial_of, verdict

OURS = ("error", "setup-limit")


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
    [("stopped", 1, ("fail", "crash")), ("stopped", 2, OURS), ("crashed", 1, OURS)],
)
def test_a_crash_after_a_short_epoch_counts_if_one_device_survives_it(how, micro, due):
    trial = replace(
        trial_of(2, mean, mean), cut_baseline=Trace(steps=[Step(micro=micro)] * STEPS, ending=Ending(how=how))
    )
    trial.ranks[0] = replace(trial.ranks[0], events=[*INIT, Occurrence(what="epoch-cut")], ending=Ending(how="crashed"))
    assert verdict("protocol.completion", trial) == due


@pytest.mark.parametrize(("site", "due"), [("t.py:7", ("error", "script-crashed")), ("t.py:9", ("fail", "crash"))])
def test_a_crash_at_the_line_where_one_device_crashes_is_no_failure(site, due):
    trial = trial_of(2, mean, mean)
    trial.baseline.ending = Ending(how="crashed", error="worker 4711 exited", site="t.py:7")
    trial.ranks[0].ending = Ending(how="crashed", error="worker 4712 exited", site=site)
    assert verdict("protocol.completion", trial) == due


def test_a_script_that_joins_no_group_is_an_error():
    trial = trial_of(2, mean, mean)
    trial.ranks = [replace(rank, events=[]) for rank in trial.ranks]
    assert verdict("protocol.completion", trial) == ("error", "world-size-ignored")


@pytest.mark.parametrize(("steps", "due"), [((0, 0, 0), "pass"), ((0, 1, 2), "fail")])
def test_a_group_made_at_every_step_is_a_repeated_init(steps, due):
    events = INIT + [Occurrence(what="group", site="train.py:20", step=step) for step in steps]
    assert verdict("init.once", Trial(steps=3, baseline=Trace(), ranks=[Trace(events=events)] * 2))[0] == due


@pytest.mark.parametrize(
    ("own_fault", "change", "expected"),
    [
        (False, Change("the backend was gloo"), ("fail", "crash")),
        (False, Change("the device count was forced", may_crash=True), OURS),
        (True, Change("the backend was gloo"), ("error", "own-fault")),
    ],
)
def test_a_crash_of_kvproofs_making_is_no_failure(own_fault, change, expected):
    trial = trial_of(2, mean, mean)
    for message in (change, Ending("crashed", "KeyError: 3", site="t.py:9", own_fault=own_fault)):
        trial.ranks[1].add(message)
    assert verdict("protocol.completion", trial) == expected


@pytest.mark.parametrize(
    ("signal", "communicating", "cause"),
    [("SIGABRT", True, "hang"), ("SIGABRT", False, "crash"), ("SIGSEGV", True, "crash")],
)
def test_the_rank_that_was_killed_explains_its_peers_crash(signal, communicating, cause):
    trial = trial_of(2, mean, mean)
    trial.ranks[0].ending = Ending("crashed", "RuntimeError: in any words", site="t.py:5", communicating=True)
    trial.ranks[1].ending = Ending("crashed", "killed", site="t.py:7", communicating=communicating, signal=signal)
    trial.ranks[1].last_collective = "allreduce number 3"
    found = result("protocol.completion", trial)
    assert found.cause == cause
    assert cause == "hang" or found.where.endswith("rank 1, t.py:7")
