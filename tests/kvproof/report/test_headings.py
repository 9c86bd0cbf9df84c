"""What every report says of a whole run."""

import json
from pathlib import Path

import pytest

from kvproof.cli import main
from kvproof.model.record import Environment, Run, save_record
from kvproof.report import publish, summary, terminal


def part(started, duration_s, **fields):
    return Run(id=started, started=f"2025-01-01T{started}Z", duration_s=duration_s, **fields)


@pytest.mark.parametrize(
    ("second", "seconds"), [(("03:02:00", 3), 33), (("02:00:20", 25), 45), (("02:00:05", 3), 30), (("01:59:00", 5), 35)]
)
def test_only_the_time_in_which_a_part_ran_is_time_taken(record_of, second, seconds):
    assert summary.running_s(record_of([], parts=[part("02:00:00", 30), part(*second)]).run) == seconds


def test_a_merged_run_of_release_1_is_headed_by_all_its_parts(tmp_path, result_of, record_of, capsys):
    parts = [
        part("02:00:00", 30, environment=Environment(commit="aaa")),
        part("03:02:00", 3, seed=7, environment=Environment(commit="bbb")),
    ]
    record = record_of([result_of("a.b")], seed=7, duration_s=3723, parts=parts)
    publish(record, tmp_path)
    page = (tmp_path / "index.html").read_text()
    for words in ("took 33 s", "seeds 0, 7", "aaa, bbb", "the last of 2025-01-01 03:02 UTC"):
        assert words in page
    assert 'name="seed" value="0, 7"' in (tmp_path / "junit.xml").read_text()
    assert json.loads((tmp_path / "ctrf.json").read_text())["results"]["extra"]["seeds"] == [0, 7]
    terminal.print_summary(record, Path("out"))
    assert " in 33 s\n" in capsys.readouterr().out


def test_runs_made_an_hour_apart_are_headed_by_their_own_time_and_seeds(tmp_path, result_of, record_of, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, started, seconds, seed in (("a", "02:00", 30, 0), ("b", "03:02", 3, 7)):
        run = {"id": name, "started": f"2025-01-01T{started}:00Z", "duration_s": seconds, "seed": seed}
        save_record(record_of([result_of("a.b", target=name)], **run), Path(name))
    assert main(["merge", "b", "a", "--out", "both"]) == 0
    page = Path("both/index.html").read_text()
    assert "took 33 s" in page
    assert "seeds 0, 7" in page


def test_a_second_night_without_some_devices_is_not_green(tmp_path, result_of, record_of):
    for night, counts in enumerate([(2, 4), (2,), (2,)], 1):
        record = record_of([result_of("a.b", devices=count) for count in counts], night=night)
        triage = publish(record, tmp_path / "out", archive=tmp_path / "archive")
    assert (summary.headline(record, triage).verdict, triage.regressions) == ("warn", 0)
    assert json.loads((tmp_path / "out" / "badge.json").read_text())["message"] == "1 pass, 1 gone"


def test_a_first_run_that_fails_is_not_called_a_regression(tmp_path, result_of, record_of, capsys):
    triage = publish(record_of([result_of("a.b", "fail")]), tmp_path / "out", archive=tmp_path / "archive")
    terminal.print_triage(triage, most_cells=0)
    assert capsys.readouterr().out == "Archived. There is no earlier run of this name to compare with.\n"
