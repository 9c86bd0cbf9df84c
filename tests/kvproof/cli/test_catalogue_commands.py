import json

from kvproof.checks.registry import CHECKS


def test_every_check_is_listed_and_explained(kvproof):
    listed = [row["id"] for row in json.loads(kvproof("list", "checks", "--json").out)]
    assert listed == [*CHECKS, "notebook.outputs"]

    explained = kvproof("explain", "*").out
    for check in CHECKS.values():
        assert check.summary in explained
        assert f"Run it: kvproof run --check {check.id}\n" in explained


def test_explain_takes_a_cell_s_id_and_suggests_the_nearest_check(kvproof):
    assert "count-per-device" in kvproof("explain", "reference/device/d4/w1/counts.updates[adam,on-worker]").out
    wrong = kvproof("explain", "counts.update")
    assert wrong.status == 2
    assert "Did you mean 'counts.updates'?" in wrong.err


def test_faults_and_targets_are_listed(kvproof):
    assert "single-push-skips-merge" in kvproof("list", "faults").out
    assert {"reference", "mxnet", "torch"} <= {
        row["name"] for row in json.loads(kvproof("list", "targets", "--json").out)
    }
