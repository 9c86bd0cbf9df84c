import subprocess

import pytest

from kvproof.archive.triage import compare
from kvproof.execution.machine import begin_run
from kvproof.model.record import RunRecord
from kvproof.report import triage_text


@pytest.fixture
def project(tmp_path):
    """A repository with one commit, and the folder below it that holds the config."""
    (tmp_path / "nightly").mkdir()
    (tmp_path / "model.py").write_text("size = 1\n")
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "a"]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "nightly"


def changed(before, after):
    return [change.what for change in compare(*(RunRecord(run=run, results=[]) for run in (before, after))).changes]


@pytest.mark.parametrize("name", ["model.py", "untracked.py", "nightly/kvproof.toml"])
def test_each_uncommitted_edit_is_a_change_of_code(project, name):
    runs = [begin_run(project=project)]
    for size in (2, 3, 3):
        (project.parent / name).write_text(f"size = {size}\n")
        runs.append(begin_run(project=project))
    assert list(map(changed, runs, runs[1:])) == [["uncommitted changes"], ["uncommitted changes"], []]
    assert "with uncommitted changes" in triage_text.stamp(runs[-1])


def test_a_report_or_a_touched_file_is_no_change_and_the_repository_is_left_alone(project):
    index = project.parent / ".git" / "index"
    before = index.read_bytes()
    (project / "results.json").write_text("{}")
    (project.parent / "model.py").touch()
    run = begin_run(project=project)
    assert run.environment.uncommitted == ""
    assert "no uncommitted changes" in triage_text.sameness(run, run)
    assert index.read_bytes() == before


def test_the_code_is_not_called_unchanged_where_nothing_is_known_of_it(record_of, tmp_path):
    outside, of_release_1 = begin_run(project=tmp_path), record_of([]).run
    assert "the code may have changed" in triage_text.sameness(outside, outside)
    assert "uncommitted changes were not recorded" in triage_text.sameness(of_release_1, of_release_1)
