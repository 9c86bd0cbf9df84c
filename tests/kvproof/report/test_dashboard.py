import json
import sys

import pytest

from kvproof.archive.store import Archive
from kvproof.archive.triage import Triage
from kvproof.cli import main
from kvproof.report.history import History


@pytest.fixture
def build(tmp_path):
    return lambda *options: main(["dashboard", str(tmp_path / "archive"), "--out", str(tmp_path / "site"), *options])


@pytest.fixture
def add(tmp_path):
    return lambda record: Archive(tmp_path / "archive").add(record, evidence_from=tmp_path)


def test_each_name_has_its_own_history_and_badge(tmp_path, add, build, result_of, record_of):
    for name in ("gpus-1", "GPUS-1", "../gpus-1"):
        add(record_of([result_of("a.b", "pass" if name == "gpus-1" else "fail")], name=name))
    assert build() == 0
    assert len({file.name.lower() for file in (tmp_path / "site" / "history").iterdir()}) == 3
    assert json.loads((tmp_path / "site" / "badge" / "gpus-1.json").read_text())["message"] == "1 pass"


def test_the_pages_of_pruned_runs_go_and_other_files_stay(tmp_path, add, build, result_of, record_of):
    newest = [add(record_of([result_of("a.b")], night=night)) for night in (1, 2)][-1]
    assert build() == 0
    (tmp_path / "site" / "run" / "notes").mkdir()
    assert main(["prune", str(tmp_path / "archive"), "--keep", "1"]) == 0
    assert build() == 0
    assert {folder.name for folder in (tmp_path / "site" / "run").iterdir()} == {newest.name, "notes"}


@pytest.mark.nightly
def test_the_front_page_stays_small_when_everything_fails_under_many_names(tmp_path, add, build, result_of, record_of):
    results = [result_of("a.b", "fail", kvstore=f"store{n}", cause=f"cause{n % 3}") for n in range(30)]
    for name in "abcdefghi":
        for night in range(1, 31):
            add(record_of(results, night=night, name=name))
    assert build() == 0
    assert (tmp_path / "site" / "index.html").stat().st_size < 2e6


def test_a_folder_without_runs_is_refused(tmp_path, build, capsys):
    assert build() == 2
    assert "not an archive" in capsys.readouterr().err
    (tmp_path / "archive" / "runs").mkdir(parents=True)
    assert build() == 2
    assert "no readable run" in capsys.readouterr().err
    assert not (tmp_path / "site").exists()


@pytest.mark.parametrize("hours", ["0", "nan", "1e99"])
def test_an_absurd_age_is_refused(build, capsys, hours):
    assert build("--stale-hours", hours) == 2
    assert "--stale-hours" in capsys.readouterr().err


def test_the_history_holds_on_to_no_result(result_of, record_of):
    history, result = History(), result_of("a.b", "fail")
    references = sys.getrefcount(result)
    history.add(record_of([result]), Triage(None, [], []), "page")
    assert sys.getrefcount(result) == references


def test_a_retired_name_loses_its_badge_and_history(tmp_path, add, build, result_of, record_of):
    for name in ("kept", "retired"):
        add(record_of([result_of("a.b")], name=name))
    assert build() == 0
    (tmp_path / "site" / "badge" / "coverage.json").touch()
    assert main(["prune", str(tmp_path / "archive"), "--name", "retired", "--keep", "0"]) == 0
    assert build() == 0
    left = {file.name for folder in ("badge", "history") for file in (tmp_path / "site" / folder).iterdir()}
    assert left == {"kept.json", "kept.svg", "kept.html", "coverage.json"}


def test_a_run_from_the_future_is_pointed_out(tmp_path, add, build, result_of, record_of):
    for started, warned in (("2025-01-01T00:00:00Z", False), ("2999-01-01T00:00:00Z", True)):
        add(record_of([result_of("a.b")], started=started))
        assert build() == 0
        assert ("Wrong clock" in (tmp_path / "site" / "index.html").read_text()) == warned
