"""`kvproof explore` and `kvproof replay`. The search runs by a clock that ticks once for each scenario."""

import itertools
import json
import math
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvproof.matrix import controller
from kvproof.model.scenario import load_scenario_file
from kvproof.tools import explore


@pytest.fixture(autouse=True)
def ticking(monkeypatch):
    """Time runs out as soon as a failure has been shrunk."""
    ticks, told = itertools.count(), []
    monkeypatch.setattr(explore, "time", SimpleNamespace(monotonic=lambda: math.inf if told else next(ticks)))
    monkeypatch.setattr(controller, "announce", told.append)


def results(verdict):
    record = json.loads(Path("kvproof-report/results.json").read_text())
    return [result for result in record["results"] if result["verdict"] == verdict]


def test_the_reference_raises_no_alarm_and_the_folder_gets_only_the_report(kvproof, tmp_path):
    ran = kvproof("explore", "--seconds", 80, "--seed", 7, "--kvstore", "device")
    assert ran.status == 0, ran.out
    assert {result["check"] for result in results("pass")} == {"explore.training", "explore.store", "explore.epochs"}
    assert [path.name for path in tmp_path.iterdir()] == ["kvproof-report"]


def test_a_bug_in_a_users_store_shrinks_to_one_push_of_one_element_and_replays(kvproof, project):
    project.edit_driver("sum(parts)", "sum(parts[:2])")
    assert kvproof("explore", "--seconds", 1000, "--devices", "1-4").status == 1
    [failure] = results("fail")
    [play] = load_scenario_file(Path("kvproof-report", failure["evidence"])).plays
    [operations] = play.scenario.ranks
    assert (play.devices, failure["flaky"]) == (3, False)
    assert [(each.verb, len(each.keys)) for each in operations if hasattr(each, "verb")] == [
        (verb, 1) for verb in ("init", "push", "pull")
    ]
    assert {each.recipe.shape for each in operations if hasattr(each, "recipe")} == {(1,)}

    command = shlex.split(failure["replay"])[1:]
    again = kvproof(*command)
    assert again.status == 1 and "device 2's contribution is missing" in again.out
    project.edit_driver()
    assert kvproof(*command).status == 0


def test_a_known_failure_does_not_fail_the_search(kvproof, project):
    project.edit_driver("sum(parts)", "sum(parts[:2])")
    project.configure(target='[[known]]\ncells = ["mine/*/explore.*"]\ncause = "wrong-sum"\nreason = "two at most"')
    assert kvproof("explore", "--seconds", 20).status == 0
    assert [result["notice"] for result in results("known")] == ["two at most"]


def test_a_broken_driver_is_an_error_and_not_a_pass(kvproof, project):
    project.edit_driver("sum(parts)", "summ(parts)")
    assert kvproof("explore", "--seconds", 5).status == 3
    assert "summ" in results("error")[0]["message"]


@pytest.mark.parametrize(("flag", "value"), [("--seconds", "0"), ("--seconds", "soon"), ("--kvstore", "ring")])
def test_a_wrong_flag_is_refused_by_name(kvproof, project, flag, value):
    ran = kvproof("explore", flag, value)
    assert ran.status == 2 and flag in ran.err


def test_too_few_gpus_are_no_reason_to_search_on_the_cpu(kvproof, project):
    project.configure(top="require_gpus = 1")
    ran = kvproof("explore", "--seconds", 5)
    assert (ran.status, ran.err) == (3, "kvproof: The run requires 1 GPU(s), and mine sees 0.\n")
