"""What counts as a catch, and what the five original bugs do."""

from dataclasses import replace

import msgspec
import pytest

from kvproof.checks.registry import CHECKS
from kvproof.guest.faults import catalogue
from kvproof.model.record import FaultOutcome
from kvproof.tools import selftest

FAULTS = catalogue()
ORIGINAL_BUGS = {
    "update-on-kvstore-ignored": "flags.update_on_kvstore[true]",
    "count-per-device": "counts.updates[adam,on-worker]",
    "single-push-skips-merge": "aggregation.updater",
    "double-init": "init.once",
    "defaults-drift": "defaults.settings[workspace_lends_beyond_limit]",
}
CASES = {
    "unguarded": replace(FAULTS["gradient-divided-twice"], invariants=("H2",)),
    "expected error": FAULTS["sparse-refused-on-one-device"],
    "mere crash": replace(FAULTS["sparse-refused-on-one-device"], symptom=""),
    "other error": replace(FAULTS["sparse-refused-on-one-device"], symptom="out of memory"),
}


@pytest.fixture(scope="module")
def tried(reference):
    trials = []
    outcomes, controls = selftest.run_selftest(reference, list(CASES.values()), jobs=1, on_trial=trials.append)
    return dict(zip(CASES, outcomes, strict=True)), dict(zip(CASES, trials, strict=True)), controls


@pytest.mark.parametrize("name", ORIGINAL_BUGS)
def test_each_founding_fault_turns_its_own_family_red(under_fault, name):
    result, fired = under_fault(name, ORIGINAL_BUGS[name])
    assert (result.verdict, fired) == ("fail", True) and result.cause not in ("raised", "crashed", "hung")


@pytest.mark.parametrize(("name", "devices"), [("count-per-device", 1), ("single-push-skips-merge", 2)])
def test_a_fault_does_nothing_where_its_bug_does_not_bite(under_fault, name, devices):
    result, fired = under_fault(name, ORIGINAL_BUGS[name], devices=devices)
    assert (result.verdict, fired) == ("pass", False)


def test_a_fault_that_fires_unnoticed_survives(tried):
    assert (tried[0]["unguarded"].fired, tried[0]["unguarded"].caught_by) == (True, [])


def test_an_error_is_a_catch_only_if_it_is_the_one_that_the_fault_is_about(tried):
    outcomes, trials, _ = tried
    assert outcomes["expected error"].caught_by == ["equivalence.sparse"]
    for case in ("mere crash", "other error"):
        assert (outcomes[case].caught_by, trials[case].mishaps[0].cause) == ([], "raised")


def test_every_catching_cell_is_played_again_without_the_fault(tried):
    _, trials, controls = tried
    assert {result.id for result in controls} == {cell.id for trial in trials.values() for cell in trial.catches}
    assert {result.verdict for result in controls} == {"pass"}


def test_a_cell_that_fails_without_the_fault_too_has_caught_nothing(reference, tried):
    trial = tried[1]["expected error"]
    assert selftest._outcome(trial, trial.catches, reference.prepared).caught_by == []


def test_a_check_that_catches_nothing_is_a_failure(reference):
    idle, *others = CHECKS
    outcome = FaultOutcome(name="sweeping", caught_by=others)
    [result] = selftest.idle_checks([outcome], reference.prepared)
    assert (result.check, result.verdict, result.cause) == (idle, "fail", "catches-nothing")
    assert selftest.idle_checks([msgspec.structs.replace(outcome, caught_by=list(CHECKS))], reference.prepared) == []
