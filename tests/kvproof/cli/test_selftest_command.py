"""`kvproof selftest` on a few faults. ci/test runs it on all of them."""

import json
from dataclasses import replace
from pathlib import Path

from kvproof.guest import faults


def test_the_record_and_the_page_say_which_check_caught_which_fault(kvproof):
    ran = kvproof("selftest", "--only", "never-shuffled,mean-overflows", "--out", "out", "-n", 2)
    assert ran.status == 0 and "2 of 2 planted faults caught" in ran.out
    caught = {fault["name"]: fault["caught_by"] for fault in json.loads(Path("out/results.json").read_text())["faults"]}
    assert caught == {"mean-overflows": ["aggregation.overflow"], "never-shuffled": ["data.order"]}
    assert "never-shuffled" in Path("out/index.html").read_text()


def test_a_survivor_and_an_idle_check_each_fail_the_run(kvproof, monkeypatch):
    caught = faults.catalogue()["never-shuffled"]
    monkeypatch.setattr(faults, "catalogue", lambda: {caught.name: replace(caught, invariants=("H1",))})
    survived = kvproof("selftest", "--only", caught.name)
    assert survived.status == 1 and "SURVIVED" in survived.out
    assert 'type="survived"' in Path("kvproof-report/junit.xml").read_text()
    assert kvproof("merge", "kvproof-report", "--out", "joined").status == 1
    monkeypatch.setattr(faults, "catalogue", lambda: {caught.name: caught})
    idle = kvproof("selftest")
    assert idle.status == 1 and "catches-nothing" in idle.out


def test_a_wrong_name_is_refused_with_the_nearest(kvproof):
    ran = kvproof("selftest", "--only", "double-int")
    assert ran.status == 2 and "double-init" in ran.err
