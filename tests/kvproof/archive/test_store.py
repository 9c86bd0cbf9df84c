import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from kvproof.archive.store import Archive
from kvproof.cli import main
from kvproof.model.errors import UsageError
from kvproof.model.record import Shard, load_record
from kvproof.report import publish


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def add(folder, tmp_path, result_of, record_of):
    def add_night(night, **run):
        return Archive(folder).add(record_of([result_of("a.b")], night=night, **run), evidence_from=tmp_path)

    return add_night


def listing(folder):
    return {name: [entry.run.id for entry in entries] for name, entries in Archive(folder).lineages().items()}


def test_runs_are_listed_by_name_in_order_of_their_start(folder, add):
    add(3)
    add(1)
    add(2, name="gpus-2")
    add(4, shard=Shard(1, 2, "m"))
    add(5, started="2025-01-01T05:00:00+09:00")
    assert listing(folder) == {
        "default": ["night-5", "night-1", "night-3"],
        "default, shard 1 of 2": ["night-4"],
        "gpus-2": ["night-2"],
    }


def test_a_run_s_name_and_id_never_become_a_path(folder, add):
    entry = add(1, name="../../elsewhere", id="/a/b")
    assert entry.parent == folder / "runs"
    assert load_record(entry).run.name == "../../elsewhere"


def test_parallel_writers_lose_nothing_and_readers_see_no_half_entry(folder, add):
    def add_then_read(night):
        add(night)
        archive = Archive(folder)
        assert list(archive.records(archive.lineages()["default"]))
        return archive.problems

    with ThreadPoolExecutor(8) as pool:
        problems = list(pool.map(add_then_read, sorted([*range(1, 21)] * 2)))

    assert not any(problems)
    assert listing(folder) == {"default": [f"night-{night}" for night in range(1, 21)]}
    assert len(list((folder / "runs").iterdir())) == 20


def test_publishing_a_run_again_does_not_compare_it_with_itself(folder, tmp_path, result_of, record_of):
    publish(record_of([result_of("a.b")]), tmp_path / "1", archive=folder)
    publish(record_of([result_of("a.b")], night=3), tmp_path / "3", archive=folder)
    for _ in range(2):
        triage = publish(record_of([result_of("a.b", "fail")], night=2), tmp_path / "2", archive=folder)
        assert (triage.previous.id, triage.regressions) == ("night-1", 1)


def test_evidence_is_archived_only_from_below_the_record(folder, tmp_path, result_of, record_of):
    out = tmp_path / "out"
    (out / "evidence").mkdir(parents=True)
    (out / "evidence" / "own.json").write_text("own")
    (tmp_path / "outside.json").write_text("outside")
    (out / "link.json").symlink_to(tmp_path / "outside.json")
    names = [
        "evidence/own.json",
        "../outside.json",
        str(tmp_path / "outside.json"),
        "link.json",
        "absent",
        "\0",
        "x" * 999,
    ]
    record = record_of(result_of(f"a.n{n}", "fail", evidence=name) for n, name in enumerate(names))

    entry = Archive(folder).add(record, evidence_from=out)

    kept = sorted(str(file.relative_to(entry)) for file in folder.rglob("*") if file.is_file())
    assert kept == ["evidence/own.json", "results.json"]


DAMAGE = {
    "cut short": (lambda text: text[: len(text) // 2], "not a whole run record"),
    "empty": (lambda text: "", "not a whole run record"),
    "newer": (lambda text: json.dumps({"format": 99}), "format 99"),
    "bad verdict": (lambda text: text.replace('"pass"', '"great"'), "great"),
    "bad time": (lambda text: text.replace("2025-01-02", "last night"), "ISO 8601"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_entry_is_named_and_left_alone(folder, add, tmp_path, result_of, record_of, capsys, damage):
    spoil, complaint = DAMAGE[damage]
    add(1)
    file = add(2) / "results.json"
    file.write_text(spoiled := spoil(file.read_text()))

    triage = publish(record_of([result_of("a.b")], night=3), tmp_path / "out", archive=folder)
    assert triage.previous.id == "night-1"
    [problem] = triage.problems
    assert complaint in problem
    assert file.parent.name in (tmp_path / "out" / "index.html").read_text()

    assert main(["dashboard", str(folder), "--out", str(tmp_path / "site")]) == 0
    assert file.parent.name in capsys.readouterr().err
    assert file.parent.name in (tmp_path / "site" / "index.html").read_text()
    assert main(["prune", str(folder), "--keep", "1"]) == 0
    assert file.parent.name in capsys.readouterr().err
    assert file.read_text() == spoiled


def test_the_reports_are_written_even_if_the_archive_cannot_be(folder, tmp_path, result_of, record_of):
    folder.write_text("a file")
    with pytest.raises(UsageError, match="cannot add the run to the archive"):
        publish(record_of([result_of("a.b")]), tmp_path / "out", archive=folder)
    assert (tmp_path / "out" / "index.html").is_file()


def test_prune_keeps_the_newest_of_each_name(folder, add):
    for night in range(1, 5):
        add(night)
    add(1, name="weekly")
    assert main(["prune", str(folder), "--keep", "2", "--dry-run"]) == 0
    assert len(listing(folder)["default"]) == 4
    assert main(["prune", str(folder), "--keep", "2"]) == 0
    assert listing(folder) == {"default": ["night-3", "night-4"], "weekly": ["night-1"]}
    assert main(["prune", str(folder), "--keep", "0", "--name", "weekly"]) == 0
    assert listing(folder) == {"default": ["night-3", "night-4"]}


def test_prune_drops_old_runs_and_abandoned_drafts_but_no_draft_in_use(folder, add):
    old = add(1)
    add(2, started=datetime.now(UTC).isoformat())
    abandoned, in_use = (shutil.copytree(old, old.with_name(f".{name}.draft")) for name in "ab")
    os.utime(abandoned, (0, 0))
    os.utime(in_use)
    assert main(["prune", str(folder), "--days", "30"]) == 0
    assert listing(folder) == {"default": ["night-2"]}
    assert (abandoned.exists(), in_use.exists()) == (False, True)


@pytest.mark.parametrize(
    "options", ["", "--keep 0", "--keep -1", "--days 0", "--days 99999999999", "--keep 0 --name typo"]
)
def test_prune_refuses_what_it_should_not_guess(folder, add, options):
    add(1)
    assert main(["prune", str(folder), *options.split()]) == 2
    assert listing(folder) == {"default": ["night-1"]}


def test_a_damaged_run_does_not_count_among_those_kept(folder, add):
    whole, damaged = add(1), add(2) / "results.json"
    damaged.write_text(damaged.read_text().replace('"pass"', '"pas"'))
    assert main(["prune", str(folder), "--keep", "1"]) == 0
    assert whole.is_dir() and damaged.is_file()
