import shlex
import subprocess
import sys

import pytest

from kvproof.matrix import plan, session

LOST_CELL = "mine/table/d4/w1/aggregation.sum[int,push]"


def test_a_clean_run_exits_0_and_writes_every_report(kvproof, project):
    ran = kvproof("run", "-n", 0, "--seed", 7)

    assert ran.status == 0
    assert "PASS: 6 cells passed" in ran.out
    assert "device mode: simulated" in ran.out
    written = {file.name for file in (project.folder / "kvproof-report").glob("[!.]*")}
    assert written == {"results.json", "index.html", "junit.xml", "ctrf.json", "summary.md", "badge.json", "badge.svg"}
    record = project.record()
    assert (record["format"], record["run"]["seed"]) == (1, 7)
    assert "numpy" in record["run"]["environment"]["targets"]["mine"]["packages"]


def test_a_failure_exits_1_and_its_replay_command_runs_that_cell_alone(kvproof, project):
    project.lose_the_fourth_device()
    ran = kvproof("run", "-n", 0)

    assert ran.status == 1
    [failure] = [result for result in project.record()["results"] if result["verdict"] != "pass"]
    assert failure["id"] == LOST_CELL
    assert failure["replay"] in ran.out
    assert kvproof(*shlex.split(failure["replay"])[1:], "--out", "again").status == 1
    [again] = project.record("again")["results"]
    assert (again["id"], again["seen"], again["due"]) == (LOST_CELL, failure["seen"], failure["due"])


def test_a_known_failure_holds_for_its_own_cause_only(kvproof, project):
    def run():
        status = kvproof("run", "--devices", 4, "--check", "aggregation.sum[int,push]").status
        [result] = project.record()["results"]
        return status, result

    project.lose_the_fourth_device()
    project.configure(target=f'[[known]]\ncells = "*/d4/*"\ncause = "{run()[1]["cause"]}"\nreason = "ticket 12"')
    status, result = run()
    assert (status, result["verdict"], result["notice"]) == (0, "known", "ticket 12")

    project.edit_driver("sum(parts)", "1 / 0")
    status, result = run()
    assert (status, result["verdict"]) == (1, "fail")
    assert "ZeroDivisionError" in result["message"]

    project.edit_driver()
    status, result = run()
    assert (status, result["verdict"]) == (0, "pass")
    assert "drop or narrow the entry" in result["notice"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--check count.updates", "Did you mean 'counts.updates'?"),
        ("--check aggregation.sum[float]", "there is no variant"),
        ("--kvstore tabel", "Did you mean 'table'?"),
        ("--check protocol.barrier", "no cell matches"),
        ("--devices 10000", "from 1 to 64"),
        ("--shard 0/2", "I from 1 to N"),
        ("--target refrence", "Did you mean 'reference'?"),
        ("--config missing.toml", "cannot read the config"),
        ("--out kvproof.toml", "--out: cannot write in"),
        ("--archive kvproof.toml", "--archive: cannot write in"),
        ("--tx nowhere", "--tx: 'nowhere' is not"),
        ("--archive=", "--archive: it is empty"),
        ("--fault count-per-device", "the built-in faults are for the reference"),
    ],
)
def test_a_wrong_command_exits_2_and_runs_nothing(kvproof, project, flags, complaint):
    ran = kvproof("run", *flags.split())

    assert ran.status == 2
    assert complaint in ran.err
    assert not (project.folder / "kvproof-report" / "results.json").exists()


@pytest.mark.parametrize(
    ("flags", "verdict", "words"),
    [
        ("--require-gpus 1", "error", "requires 1 GPU(s), and mine sees 0"),
        ("--python no/such/python", "error", "no/such/python"),
        ("--check aggregation.sum[int,pushpull]", "skip", "no cell was judged"),
    ],
)
def test_a_run_that_could_not_tell_exits_3(kvproof, project, flags, verdict, words):
    ran = kvproof("run", "-n", 0, *flags.split())

    assert ran.status == 3
    assert words in ran.out
    assert set(project.verdicts().values()) == {verdict}


def test_what_a_target_prints_and_raises_stays_text_across_workers(kvproof, project):
    project.edit_driver("self.values[key] = sum(parts)", r"raise ValueError('\x1b[2J<script>\ud800\x00')")
    ran = kvproof("run", "-n", 2, "--devices", "1,2", "--check", "aggregation.sum[int,push]")

    assert ran.status == 1
    assert list(project.verdicts().values()) == ["fail", "fail"]
    assert r"<script>\ud800\x00" in ran.out
    assert "\x1b" not in ran.out


def test_git_bisect_finds_the_commit_and_steps_over_one_that_cannot_be_judged(project):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(
            ["git", *identity, *words], capture_output=True, text=True, check=True, timeout=600
        ).stdout

    git("init", "--initial-branch=main")
    changes = {"good": "sum(parts)", "unfit": "(", "still good": "sum(parts[:9])", "bad": "sum(parts[:3])"}
    for message, code in changes.items():
        project.edit_driver("sum(parts)", code)
        git("add", "kvproof.toml", "kvproof_driver.py")
        git("commit", "-m", message)
    git("bisect", "start", "HEAD", "HEAD~3")
    git("checkout", "main~2")
    git("bisect", "run", "kvproof", "run", "--git-bisect", "--devices", "4")

    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "bad\n"
    assert [line for line in git("bisect", "log").splitlines() if line.startswith("# skip") and "unfit" in line]


@pytest.mark.parametrize("flag", ["--devcies=2", "--devices=0"])
def test_a_wrong_command_stops_git_bisect(kvproof, flag):
    assert kvproof("run", "--git-bisect", flag).status == 255


@pytest.mark.parametrize(("module", "stage"), [(plan, "make_plan"), (session, "run_session")])
def test_a_run_that_dies_leaves_no_earlier_pass_and_blames_no_commit(kvproof, project, monkeypatch, module, stage):
    out = project.folder / "kvproof-report"
    assert kvproof("run", "--devices", 1).status == 0
    (out / "notes.txt").touch()
    assert kvproof("run", "--kvstore", "tabel").status == 2
    assert list(project.verdicts().values()) == ["pass", "pass"]

    monkeypatch.setattr(module, stage, lambda *_, **__: 1 / 0)
    assert kvproof("run", "--git-bisect").status == 125
    assert [file.name for file in out.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("files", [["a/store.py", "b/store.py"], ["a/notebooks.py"]])
def test_drivers_whose_names_clash_are_refused(kvproof, project, files):
    for file in map(project.folder.joinpath, files):
        file.parent.mkdir()
        file.write_text(project.driver.read_text())
    ran = kvproof("run", "--target", ",".join(files))

    assert ran.status == 2
    assert "that name is taken" in ran.err


def test_a_target_or_check_without_a_cell_does_not_pass_unmentioned(kvproof, project):
    project.configure(target='[targets.other]\ndriver = "kvproof_driver.py"\nchecks = "protocol.barrier"')
    for command in ("run", "doctor"):
        ran = kvproof(command)
        assert (ran.status, "target other has no cell" in ran.err) == (2, True)

    assert kvproof("run", "--devices", 1).status == 0
    notes = ["Target other has no cell in this run.", "No cell of this run belongs to the check protocol.barrier."]
    assert project.record()["run"]["notes"] == notes


def test_a_bare_name_is_a_virtual_environment_only_if_it_holds_an_interpreter(kvproof, project):
    (project.folder / "python").mkdir()  # as in MXNet's repository
    (project.folder / "venv").symlink_to(sys.prefix)
    project.configure(target='python = "venv"')

    assert kvproof("run", "--devices", 1).status == 0
    assert kvproof("run", "--devices", 1, "--python", "python").status == 0


def test_a_refusal_stays_text(kvproof, project):
    project.configure(target=r'[targets."\u001b]0;x"]')
    assert r"targets.\x1b]0;x:" in kvproof("run").err
