import shlex
import shutil
import sys

import pytest


@pytest.fixture
def whole(kvproof, project):
    """What a run in one process finds, with a bug in the store."""
    project.lose_the_fourth_device()
    assert kvproof("run", "-n", 0, "--out", "whole").status == 1
    results, evidence = project.substance("whole")
    assert len(results) == 6
    assert len(evidence) == 1
    return results, evidence


def test_shards_join_into_the_whole_run_and_a_missing_one_is_an_error(kvproof, project, whole):
    statuses = [kvproof("run", "-n", 0, "--shard", f"{index}/2", "--out", f"part-{index}").status for index in (1, 2)]

    assert sorted(statuses) == [0, 1]
    assert kvproof("merge", "part-2", "part-1", "--out", "joined").status == 1
    assert project.substance("joined") == whole

    alone = kvproof("merge", f"part-{statuses.index(0) + 1}", "--out", "alone")
    assert alone.status == 3
    assert f"Shard {statuses.index(1) + 1} of 2 left no record" in alone.out


def test_more_shards_than_worlds_leave_an_empty_one_that_still_joins(kvproof, project):
    for index in (1, 2):
        kvproof("run", "--devices", 1, "--shard", f"{index}/2", "--out", f"part-{index}")

    assert kvproof("merge", "part-1", "part-2", "--out", "joined").status == 0
    assert list(project.verdicts("joined").values()) == ["pass", "pass"]


def test_a_remote_worker_uses_its_own_checkout_and_sends_the_evidence_back(kvproof, project, whole, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for name in ("kvproof.toml", "kvproof_driver.py"):
        shutil.copy(project.folder / name, elsewhere)
    project.edit_driver()  # so that a failure can only come from the other checkout

    ran = kvproof("run", "--tx", f"popen//python={sys.executable}//chdir={elsewhere}")

    assert ran.status == 1
    assert project.substance() == whole
    assert "ran its cells on" in ran.out
    assert not (elsewhere / "kvproof-report").exists()


def test_a_remote_worker_that_cannot_start_leaves_every_cell_an_error(kvproof, project):
    ran = kvproof("run", "--tx", "popen//python=/no/such/python")

    assert ran.status == 3
    assert list(project.verdicts().values()) == ["error"] * 6
    assert "/no/such/python" in ran.out


def test_a_worker_that_is_killed_costs_one_cell(kvproof, project):
    kill_the_worker_once = """\
import os, signal
        if len(parts) == 4 and not os.path.exists(__file__ + ".done"):
            open(__file__ + ".done", "w").close()
            pid = os.getpid()
            for _ in ("fork server", "reaper", "worker"):
                pid = int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
            if b"exec(eval(" in open(f"/proc/{pid}/cmdline", "rb").read():
                os.kill(pid, signal.SIGKILL)
        self.values[key] = sum(parts)"""
    project.edit_driver("self.values[key] = sum(parts)", kill_the_worker_once)

    assert kvproof("run", "-n", 2).status == 3
    unjudged = {cell: verdict for cell, verdict in project.verdicts().items() if verdict != "pass"}
    assert unjudged == {"mine/table/d4/w1/aggregation.sum[int,push]": "error"}
    assert len(project.verdicts()) == 6


def test_a_world_that_only_one_shard_s_machine_offers_is_not_lost_in_silence(kvproof, project):
    for index, kvstores in ((1, "ab"), (2, "abcd")):
        project.edit_driver('{"table": KVStore(store=MyStore)}', f"dict.fromkeys({kvstores!r}, KVStore(store=MyStore))")
        assert kvproof("run", "-n", 0, "--devices", 1, "--shard", f"{index}/2", "--out", f"part-{index}").status == 0
    ran = kvproof("merge", "part-1", "part-2", "--out", "joined")

    assert ran.status == 3
    assert "no shard ran these: mine/d/d1/w1." in ran.out


def test_a_missing_shard_s_replay_command_gives_the_part_that_was_missing(kvproof, project):
    (project.folder / "kvproof.toml").rename("other.toml")
    kvproof("run", "-n", 0, "--config", "other.toml", "--name", "a b", "--seed", 3, "--shard", "1/2", "--out", "part")
    assert kvproof("merge", "part", "--out", "joined").status == 3

    assert kvproof(*shlex.split(project.record("joined")["results"][-1]["replay"])[1:], "-n", 0).status == 0
    assert kvproof("merge", "part", "kvproof-report-replay", "--out", "joined").status == 0
    assert len(project.verdicts("joined")) == 6


def run_shard(kvproof, index, *flags):
    return kvproof("run", "-n", 0, "--devices", "1,2", "--shard", f"{index}/2", "--out", f"part-{index}", *flags).status


def test_the_record_that_a_refused_shard_leaves_is_stale_until_it_runs_again(kvproof, project):
    assert [run_shard(kvproof, index) for index in (1, 2)] == [0, 0]
    for wrong in (["--kvstore", "tabel"], ["--devcies", "2"], ["--python", ""]):
        earlier = project.record("part-2")
        assert run_shard(kvproof, 2, *wrong) == 2
        assert project.record("part-2") == earlier
        ran = kvproof("merge", "part-1", "part-2/results.json", "--out", "joined")
        assert (ran.status, "shard 2 was to run again, but its command was refused" in ran.out) == (3, True)

        assert run_shard(kvproof, 2) == 0
        assert kvproof("merge", "part-1", "part-2", "--out", "joined").status == 0


@pytest.mark.parametrize("role", ["driver", "fault"])
def test_shards_between_which_a_file_was_edited_are_unlike_outside_a_repository_too(kvproof, project, role):
    files = {"driver": project.driver, "fault": project.folder / "fault.py"}
    files["fault"].write_text("def plant():\n    pass\n")
    assert [run_shard(kvproof, index, "--fault", "fault.py") for index in (1, 2)] == [0, 0]
    assert kvproof("merge", "part-1", "part-2", "--out", "joined").status == 0

    files[role].write_text(files[role].read_text() + "EDITED = True\n")
    assert run_shard(kvproof, 2, "--fault", "fault.py") == 0
    ran = kvproof("merge", "part-1", "part-2", "--out", "joined")
    assert (ran.status, f"the content of its {role} file" in ran.out) == (3, True)


def test_shards_of_configs_that_judge_differently_are_refused(kvproof, project):
    assert run_shard(kvproof, 1) == 0
    for change in ('variables = { FUSED = "1" }', '[[known]]\ncells = "*"\ncause = "wrong-sum"\nreason = "old"'):
        project.configure(target=change)
        assert run_shard(kvproof, 2) == 0
        ran = kvproof("merge", "part-1", "part-2", "--out", "joined")
        assert (ran.status, "the digest of the matrix (config" in ran.err) == (2, True)
