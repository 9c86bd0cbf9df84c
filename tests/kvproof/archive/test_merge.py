import pytest

from kvproof.cli import main
from kvproof.model.record import Environment, Shard, TargetEnvironment, load_record, save_record


@pytest.fixture
def shard(tmp_path, result_of, record_of):
    """Give a writer of shard `index` of 3, which holds the one cell on that many devices."""

    def write(index, *, verdict="pass", evidence="", night=1, **run):
        folder = tmp_path / f"night-{night}-shard-{index}"
        run = {"id": folder.name, "shard": Shard(index, 3, "digest"), "name": "nightly", **run}
        save_record(
            record_of([result_of("a.b", verdict, devices=index, evidence=evidence)], night=night, **run), folder
        )
        return folder

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def merge(folders, out, *options):
    return main(["merge", *map(str, folders), "--out", str(out), *map(str, options)])


def test_shards_join_into_the_same_record_in_any_order(shard, out, tmp_path):
    folders = [
        shard(1, duration_s=5),
        shard(2, started="2025-01-01T02:01:00Z", duration_s=10),
        shard(3, notes=["a note"]),
    ]
    assert merge(folders, out) == 0
    assert merge(folders[::-1], tmp_path / "again") == 0
    record = load_record(out)
    assert record == load_record(tmp_path / "again")
    assert [result.devices for result in record.results] == [1, 2, 3]
    assert (record.run.shard, record.run.name, record.run.duration_s, record.run.notes) == (
        None,
        "nightly",
        15,
        ["shard 3: a note"],
    )


@pytest.mark.parametrize("loss", ["not named", "no folder", "cut short"])
def test_a_missing_shard_is_an_error(shard, out, tmp_path, loss):
    folders = [shard(1), shard(3)]
    if loss == "no folder":
        folders.append(tmp_path / "absent")
    if loss == "cut short":
        folders.append(shard(2))
        (folders[-1] / "results.json").write_text('{"format": 1, "ru')
    assert merge(folders, out) == 3
    [error] = [result for result in load_record(out).results if result.verdict != "pass"]
    assert (error.verdict, error.cause) == ("error", "missing-shard")
    assert "Shard 2 of 3" in error.message
    assert error.replay.endswith("--shard 2/3")


def test_a_failure_outranks_a_missing_shard(shard, out):
    assert merge([shard(1, verdict="fail")], out) == 1


@pytest.mark.parametrize(
    ("run", "complaint"),
    [
        ({"fault": "double-init"}, "planted fault"),
        ({"shard": Shard(2, 4, "digest")}, "number of shards"),
        ({"shard": None}, "number of shards"),
        ({"shard": Shard(2, 3, "narrower")}, "matrix"),
        ({"shard": Shard(1, 3, "digest")}, "shard 1 of 3 is in both"),
        ({"shard": Shard(7, 3, "digest")}, "no shard 7 of 3"),
        ({"name": "weekly"}, "name"),
        ({"night": 2}, "commit"),
        ({"seed": 7}, "the seed is 0 in"),
    ],
)
def test_parts_of_different_runs_are_refused(shard, out, capsys, run, complaint):
    assert merge([shard(1), shard(2, **run)], out) == 2
    assert complaint in capsys.readouterr().err
    assert not out.exists()


def test_no_record_is_overwritten_or_counted_twice(shard, out, tmp_path):
    first = shard(1, shard=None)
    before = load_record(first)
    assert merge([first, shard(2, shard=None)], first) == 2
    assert merge([first, first], out) == 2
    assert merge([tmp_path / "absent"], out) == 2
    assert load_record(first) == before


def test_whole_runs_of_different_targets_join_side_by_side(tmp_path, out, result_of, record_of):
    for target in ("torch", "paddle"):
        machine = Environment(targets={target: TargetEnvironment(driver=target)})
        record = record_of([result_of("a.b", target=target)], id=target, name=target, environment=machine)
        save_record(record, tmp_path / target)
    assert merge([tmp_path / "torch", tmp_path / "paddle", tmp_path / "absent"], out, "--name", "all") == 3
    record = load_record(out)
    assert (record.run.name, set(record.run.environment.targets)) == ("all", {"torch", "paddle"})
    assert [result.cause for result in record.results] == [None, None, "missing-record"]


def test_evidence_follows_its_result_even_where_names_clash(shard, out):
    folders = [shard(index, verdict="fail", evidence="evidence/scenario.json") for index in (1, 2, 3)]
    for index, folder in enumerate(folders, 1):
        (folder / "evidence").mkdir()
        (folder / "evidence" / "scenario.json").write_text(str(index))
    assert merge(folders, out) == 1
    assert [(out / result.evidence).read_text() for result in load_record(out).results] == ["1", "2", "3"]


def test_a_gpu_lost_on_any_shard_s_machine_is_noticed(shard, out, tmp_path, capsys):
    for night, counts in ((1, [2, 2, 2]), (2, [2, 2, 1])):
        folders = [shard(i, night=night, environment=Environment(gpus=["A100"] * n)) for i, n in enumerate(counts, 1)]
        assert merge(folders, out, "--archive", tmp_path / "archive") == 0
    assert "machine changed: GPU count: 2 -> 1 | 2" in capsys.readouterr().out


def test_a_lost_cell_fails_the_merge_on_request(shard, out, tmp_path):
    options = "--archive", tmp_path / "archive", "--fail-on-regression"
    assert merge([shard(1), shard(2), shard(3)], out, *options) == 0
    second = [shard(1, night=2), shard(2, night=2), shard(3, night=2, verdict="skip")]
    assert merge(second, out, *options[:2]) == 0
    assert merge(second, out, *options) == 1
    assert merge(second, out, options[2]) == 2


@pytest.mark.parametrize("second_try", ["repeated", "late"])
@pytest.mark.parametrize("salt", "abcd")  # a joined run's id is a digest, which must not decide the order
def test_shards_that_are_joined_again_become_the_latest_run(shard, out, tmp_path, salt, second_try):
    options = "--archive", tmp_path / "archive"
    steady = [shard(1, id=salt), shard(2)]
    merge(steady + [shard(3)] * (second_try == "repeated"), out, *options)
    started = "2025-01-01T05:00:00Z" if second_try == "repeated" else "2025-01-01T01:00:00Z"
    assert merge([*steady, shard(3, verdict="fail", id="again", started=started)], out, *options) == 1

    assert main(["dashboard", str(tmp_path / "archive"), "--out", str(tmp_path / "site")]) == 0
    assert '"1 fail"' in (tmp_path / "site" / "badge" / "nightly.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [('"duration_s": 0.0', '"duration_s": 1e308', "duration_s"), ('"format": 1', '"format": 0', "no format 0")],
)
def test_an_absurd_record_is_refused(shard, out, capsys, old, new, complaint):
    file = shard(1) / "results.json"
    file.write_text(file.read_text().replace(old, new))
    assert merge([file], out) == 2
    assert complaint in capsys.readouterr().err


def test_an_empty_word_is_not_the_current_folder(shard, out, capsys):
    assert merge([shard(1)], out, "--archive", "") == 2
    assert "--archive: it is empty" in capsys.readouterr().err


def test_diff_says_when_its_runs_look_swapped(shard, capsys):
    old, new = str(shard(1)), str(shard(1, verdict="fail", night=2))
    assert (main(["diff", old, new]), capsys.readouterr().err) == (1, "")
    assert main(["diff", new, old]) == 0
    assert "NEW started before OLD" in capsys.readouterr().err


def software(*, numpy="2.0.0", python="3.11.2", more=(), **machine):
    target = TargetEnvironment(python=python, packages={"numpy": numpy, **dict(more)})
    return Environment(targets={"reference": target}, **machine)


def test_a_shard_of_last_night_is_an_error_unless_its_age_is_accepted(shard, out):
    folders = [shard(1, started="2024-12-31T02:00:00Z", duration_s=3600), shard(2), shard(3)]
    assert merge(folders, out) == 3
    [error] = [result for result in load_record(out).results if result.verdict != "pass"]
    assert (error.cause, error.replay[-11:]) == ("stale-shard", "--shard 1/3")
    assert "shard 1 ran on 2024-12-31, and had ended 23 h before shard 2 started" in error.message
    assert merge(folders, out, "--stale-hours", 23.5) == 0
    assert load_record(out).run.duration_s == 3600


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"numpy": "1.26.0"}, "package numpy: 2.0.0 in shard 1, shard 3 and 1.26.0 in shard 2"),
        ({"python": "3.9.2"}, "Python: 3.11 in shard 1, shard 3 and 3.9 in shard 2"),
        ({"uncommitted": "abc"}, "uncommitted changes: none in shard 1, shard 3 and abc in shard 2"),
        ({"python": "3.11.9", "host": "other", "gpus": ["A100"], "more": {"cupy": "13"}}, None),
    ],
)
def test_shards_may_differ_in_their_machines_but_not_in_their_software(shard, out, other, words):
    folders = [shard(i, environment=software(**{"uncommitted": ""} | (other if i == 2 else {}))) for i in (1, 2, 3)]
    assert merge(folders, out) == (3 if words else 0)
    errors = [result for result in load_record(out).results if result.verdict != "pass"]
    assert [(error.cause, words in error.message) for error in errors] == ([("unlike-shards", True)] if words else [])


def test_whole_runs_that_differ_are_joined_and_the_notes_say_how(shard, out):
    first = shard(1, shard=None, name="a", duration_s=30, environment=software(), notes=["own", "shared"])
    second = shard(
        2, shard=None, name="b", night=4, duration_s=3, seed=7, environment=software(numpy="1"), notes=["shared"]
    )
    assert merge([second, first], out) == 0
    run = load_record(out).run
    assert (run.duration_s, run.seed, sorted(part.seed for part in run.parts)) == (33, 0, [0, 7])
    assert run.notes == [
        "b; a: shared",
        "a: own",
        "The parts differ in age: a ran on 2025-01-01, and had ended 3 days before b started.",
        "The parts differ in target reference: package numpy: 1 in b and 2.0.0 in a.",
        "The parts differ in seed: 7 in b and 0 in a.",
    ]


def test_a_note_of_every_shard_names_none(shard, out):
    assert merge([shard(index, notes=["of all"]) for index in (1, 2, 3)], out) == 0
    assert load_record(out).run.notes == ["of all"]
