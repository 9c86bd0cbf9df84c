import json

from kvproof.checks.causes import CAUSES
from kvproof.checks.registry import CHECKS, SCRIPT_CHECKS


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


def test_explain_knows_a_script_s_checks_and_gives_both_meanings_of_a_shared_id(kvproof):
    for check in SCRIPT_CHECKS.values():
        explained = kvproof("explain", f"train.py/script/d2/w1/{check.id}").out
        assert check.summary in explained
        assert ("Run it: kvproof run" in explained) == (check.id in CHECKS)
    assert "mean-of-means: Each rank" in kvproof("explain", "equivalence").out


def test_causes_are_listed_and_explained(kvproof):
    assert len(json.loads(kvproof("list", "causes", "--json").out)) == len(CAUSES)
    both = kvproof("explain", "Same_Order").out
    assert "[[known]]" in both and "[script.intended]" in both
    assert "was not judged" in kvproof("explain", "gradients-not-judged").out
    assert "Did you mean 'mean-of-means'?" in kvproof("explain", "mean-of-mean").err
