"""`kvproof replay`, on the evidence of a run and on files that were edited."""

import json
import shlex
from pathlib import Path

import pytest

from kvproof.checks.legality import why_illegal
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import load_scenario_file

STEP = {
    "kind": "training",
    "parameters": [{"name": "w", "start": {"shape": [1]}}],
    "optimizer": {"name": "sgd", "options": {"learning_rate": 0.5}},
    "operations": [{"op": "train", "windows": [[[{"samples": [0]}, {"samples": [1]}]]]}],
}
READ = {"op": "read", "buffer": "b"}


def write(scenario=STEP, *, devices=2, workers=1, **fields):
    plays = [{"devices": devices, "workers": workers, "scenario": scenario}]
    file = {"format": 1, "target": "reference", "kvstore": "device", "check": "mine.step", "plays": plays}
    Path("case.json").write_text(json.dumps(file | fields))
    return Path("case.json")


def test_a_file_written_by_hand_fails_under_a_fault_and_passes_without(kvproof):
    faulty = kvproof("replay", write(), "--fault", "gradient-divided-twice")
    assert faulty.status == 1 and "the gradient is 1/2 of expected, which equals the device count" in faulty.out
    status, out, _ = kvproof("replay", "case.json")
    assert (status, out.splitlines()[0]) == (0, "PASS: reference/device/d2/w1/mine.step")
    assert "compared weights: 2, weight changes: 2" in out


def test_replaying_a_planted_failure_names_its_fault_and_leaves_the_report(kvproof):
    cell = ("--kvstore", "device", "--devices", 2, "--check", "equivalence.step[sgd,on-worker]")
    assert kvproof("run", *cell, "--fault", "gradient-divided-twice", "-n", 0).status == 1
    record = Path("kvproof-report/results.json").read_text()
    [failure] = json.loads(record)["results"]
    evidence = Path("kvproof-report", failure["evidence"])
    clean = kvproof("replay", evidence)
    assert clean.status == 0 and "add --fault gradient-divided-twice" in clean.out
    planted = kvproof("replay", evidence, "--fault", "gradient-divided-twice")
    assert planted.status == 1 and "add --fault" not in planted.out
    assert kvproof(*shlex.split(failure["replay"])[1:], "-n", 0).status == 1
    assert Path("kvproof-report/results.json").read_text() == record


def test_a_scenario_that_the_target_cannot_play_is_no_pass(kvproof, project):
    ran = kvproof("replay", write(kvstore="table"), "--target", "mine")
    assert ran.status == 3 and "SKIP" in ran.out


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"format": 2}, "Upgrade kvproof"),
        ({"plays": []}, "not a whole scenario file"),
        ({"target": "nobody"}, "there is no target 'nobody'"),
        ({"target": "driver.py"}, "is not a name"),
        ({"kvstore": "ring"}, "there is no kvstore 'ring'"),
        ({"devices": 3}, "a micro-batch has 2 batch(es), and the world has 3 replica(s)"),
    ],
)
def test_a_file_that_cannot_be_played_is_refused_with_the_reason(kvproof, fields, words):
    ran = kvproof("replay", write(**fields))
    assert ran.status == 2 and words in ran.err


@pytest.mark.parametrize(
    ("scenario", "size", "words"),
    [
        (STEP, {"devices": 1, "workers": 2}, "not a distributed one"),
        (STEP, {"devices": 64, "workers": 64}, "256 at most"),
        (STEP | {"operations": []}, {}, "observes nothing"),
        (STEP | {"observe": []}, {}, "observes nothing"),
        (STEP | {"operations": [{"op": "train", "windows": []}]}, {}, "needs a window"),
        (STEP | {"operations": [{"op": "restart", "checkpoint": "a"}, *STEP["operations"]]}, {}, "nothing saves"),
        (STEP | {"parameters": [STEP["parameters"][0] | {"tied_to": "v"}]}, {}, "no parameter 'v'"),
        ({"kind": "store", "ranks": [[]]}, {}, "observes nothing"),
        ({"kind": "store", "ranks": [[READ], [READ]]}, {}, "operations for 2 rank(s)"),
        ({"kind": "store", "ranks": [[READ]]}, {}, "no buffer 'b'"),
    ],
)
def test_an_illegal_scenario_is_never_blamed_on_the_target(kvproof, scenario, size, words):
    assert words in why_illegal(load_scenario_file(write(scenario, **size)).plays, Capabilities())
