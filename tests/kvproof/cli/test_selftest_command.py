"""`kvproof selftest` on a few faults. ci/test runs it on all of them."""

import json
from dataclasses import replace
from pathlib import Path

from kvproof.config.matrix import Config
from kvproof.config.targets import TargetSpec
from kvproof.guest import faults
from kvproof.guest.faults import vacuous
from kvproof.matrix import runner
from kvproof.model.cell import Target
from kvproof.model.passing import Pass
from kvproof.tools import single_target, vacuity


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
    monkeypatch.setattr(vacuous, "TARGETS", {})
    idle = kvproof("selftest")
    assert idle.status == 1 and "catches-nothing" in idle.out


def test_a_fault_that_needs_a_missing_extra_is_a_skip_that_names_it(kvproof, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ml_dtypes'] = None\n")
    target = Target(name="reference", driver="reference", python="", variables={"PYTHONPATH": str(tmp_path)})
    open_single_target = single_target.open_single_target
    monkeypatch.setattr(
        single_target,
        "open_single_target",
        lambda _, request: open_single_target(Config(targets=(TargetSpec(target=target),)), request),
    )
    ran = kvproof("selftest", "--only", "bfloat16-*,never-shuffled")
    assert ran.status == 0 and "1 of 1 planted fault caught" in ran.out
    assert "bfloat16-not-clipped was not planted: bfloat16 needs the extra kvproof[bfloat16]" in ran.out
    assert kvproof("selftest", "--only", "bfloat16-*").status == 3


def test_a_vacuous_target_fails_the_run_only_if_a_check_passes_it(kvproof, monkeypatch):
    cells_of = vacuity.cells_of
    monkeypatch.setattr(
        vacuity, "cells_of", lambda *world: [c for c in cells_of(*world) if c.check == "counts.updates"]
    )
    sound = kvproof("selftest", "--only", "vacuous-unobserved,vacuous-none")
    assert sound.status == 0 and "Of 6 cells, none passed without evidence" in sound.out
    monkeypatch.setattr(runner, "judge", lambda *_: Pass({"weights": 1, "update counts": 1}))
    for name in ("vacuous-unobserved", "vacuous-idle"):
        credulous = kvproof("selftest", "--only", name)
        assert credulous.status == 1 and "passed-without-evidence" in credulous.out


def test_a_wrong_name_is_refused_with_the_nearest(kvproof):
    ran = kvproof("selftest", "--only", "double-int")
    assert ran.status == 2 and "double-init" in ran.err
