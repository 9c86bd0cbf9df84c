"""Cells that have no meaning on a kvstore. The skeleton's has a store, and neither a trainer nor stock models."""

import pytest

OF_A_TRAINER = "mine/table/d2/w1/equivalence.step[sgd]"
WITH_INT_KEYS = "mine/table/d2/w1/aggregation.sum[int,push]"


@pytest.fixture
def run(kvproof, project):
    def call(*flags, top="", end=""):
        config = f'devices = [2]\n{top}\n[targets.mine]\ndriver = "kvproof_driver.py"\n{end}'
        (project.folder / "kvproof.toml").write_text(config)
        ran = kvproof("run", "-n", 0, *flags)
        return ran, {result["id"]: result for result in project.record()["results"]}

    return call


def test_a_missing_part_gives_a_note_and_a_missing_method_a_skip(kvproof, run):
    ran, planned = run()
    _, every = run("--check", "*")

    assert ran.status == 0
    assert "`pushpull(keys, values, outs)`" in planned["mine/table/d2/w1/aggregation.sum[int,pushpull]"]["message"]
    left_out = every.keys() - planned.keys()
    assert OF_A_TRAINER in left_out
    assert {every[name]["verdict"] for name in left_out} == {"skip"}
    assert f"{len(left_out)} cell(s) need what their kvstore does not have" in ran.out
    assert "table: no training scenarios are planned, for want of a `trainer`" in kvproof("doctor").out


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (("--check", "equivalence.step[sgd]"), {}),
        ((), {"top": 'checks = ["equivalence"]'}),
        ((), {"end": '[[known]]\ncells = "*/equivalence.step"\ncause = "wrong-update"\nreason = "r"'}),
    ],
)
def test_a_cell_that_is_named_gets_its_skip(run, flags, config):
    ran, results = run(*flags, **config)

    assert results[OF_A_TRAINER]["message"] == "the driver does not offer training scenarios"
    assert "covers no cell" not in ran.out


def test_exclusions_that_leave_only_such_cells_are_no_usage_error(run):
    ran, results = run("--check", "!{aggregation,equivalence,replicas,counts,init,protocol,flags,defaults,resume}")

    assert ran.status == 3
    assert {result["verdict"] for result in results.values()} == {"skip"}


@pytest.mark.parametrize("lasting", [False, True])
def test_a_lack_is_a_skip_unless_the_driver_calls_it_lasting(project, run, lasting):
    project.edit_driver("store=MyStore", "store=MyStore, lacks={'int_keys': 'names only', 'trainer': 'not here'}")
    if lasting:
        method = "    def lack_is_lasting(self, feature):\n        return feature == 'int_keys'\n\n"
        project.driver.write_text(project.driver.read_text().replace("    def kvstores", f"{method}    def kvstores"))
    _, results = run()

    assert results[OF_A_TRAINER]["message"] == "not here"
    assert results.get(WITH_INT_KEYS, {}).get("message") == (None if lasting else "names only")


def test_an_archive_misses_no_skip_but_misses_a_cell_that_was_judged(project, run):
    run("--archive", "archive", top='checks = ["*"]')
    ran, _ = run("--archive", "archive")
    assert ran.status == 0
    assert "gone" not in ran.out

    project.edit_driver("store=MyStore", "store=MyStore, lacks={'int_keys': 'names only'}")
    project.driver.write_text(project.driver.read_text() + "\n    lack_is_lasting = lambda self, feature: True\n")
    ran, results = run("--archive", "archive")
    assert WITH_INT_KEYS not in results
    assert "gone" in ran.out
