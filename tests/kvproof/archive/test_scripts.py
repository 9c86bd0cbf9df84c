"""One script in several configurations: apart in an archive, and side by side in a merged report."""

import re

import pytest

from kvproof.archive.store import Archive
from kvproof.cli import main
from kvproof.model.record import Environment, TargetEnvironment, load_record, save_record
from kvproof.report import publish


@pytest.fixture
def script_run(result_of, record_of):
    def make(arguments="", verdict="pass", *, command="train.py", devices=2, night=1, of_release_1=False):
        replay = f"kvproof script {command} --devices {devices}" + (f" -- {arguments}" if arguments else "")
        result = result_of("data.order", verdict, target="train.py", kvstore="script", devices=devices, replay=replay)
        machine = Environment(targets={"train.py": TargetEnvironment(driver="script")})
        run = {"id": replay, "name": "script train.py", "environment": machine, "notes": ["The script ran 4 times."]}
        return record_of([result], night=night, arguments="" if of_release_1 else arguments, **run)

    return make


@pytest.fixture
def merged(tmp_path):
    def merge(*records, status=0):
        for number, record in enumerate(records):
            save_record(record, tmp_path / str(number))
        folders = [str(tmp_path / str(number)) for number in range(len(records))]
        assert main(["merge", *folders, "--out", str(tmp_path / "out")]) == status
        return None if status == 2 else load_record(tmp_path / "out")

    return merge


@pytest.mark.parametrize("of_release_1", [False, True])
def test_a_run_is_compared_only_with_runs_of_the_same_arguments(script_run, tmp_path, of_release_1):
    def archived(record):
        return publish(record, tmp_path / "out", archive=tmp_path / "archive")

    archived(script_run("--hook buggy", "fail", of_release_1=of_release_1))
    assert archived(script_run("--hook sound", night=2)).previous is None
    assert archived(script_run(night=3)).previous is None
    assert [move.kind for move in archived(script_run("--hook buggy", night=4)).moves] == ["fixed"]
    assert len(Archive(tmp_path / "archive").lineages()) == 3
    assert main(["prune", str(tmp_path / "archive"), "--name", "script train.py", "--keep", "0"]) == 0
    assert Archive(tmp_path / "archive").lineages() == {}


@pytest.mark.parametrize("of_release_1", [False, True])
def test_configurations_of_one_script_stand_side_by_side(script_run, merged, of_release_1):
    runs = [script_run(*run, of_release_1=of_release_1) for run in [("--hook buggy", "fail"), ("--data a/b",), ()]]
    record = merged(*runs, status=1)
    targets = ["train.py+hook-buggy", "train.py+data-a-b", "train.py"]
    assert [result.id for result in record.results] == [f"{target}/script/d2/w1/data.order" for target in targets]
    assert [result.target for result in record.results] == list(record.run.environment.targets) == targets
    assert [result.replay for result in record.results] == [run.results[0].replay for run in runs]
    assert record.run.notes == [f"{'; '.join(targets)}: The script ran 4 times."]


@pytest.mark.parametrize(
    "pair",
    [
        [{"arguments": "--shift 1"}, {"arguments": "--shift -1"}],
        [{"arguments": f"{'x' * 300} {end}"} for end in "ab"],
        [{"command": "a/train.py"}, {"command": "b/train.py"}],
        [{"command": "train.py --steps 5"}, {"command": "train.py --steps 9"}],
        [{"arguments": "--lr 1"}, {"arguments": "--lr 2", "devices": 4}],
    ],
)
def test_any_two_configurations_get_two_names_whatever_their_order(script_run, merged, pair):
    runs = [script_run(**run) for run in pair]
    targets = [result.target for result in merged(*runs).results]
    assert len(set(targets)) == 2
    assert all(re.fullmatch(r"train\.py\+[\w.+-]{1,70}", target) for target in targets)
    assert [result.target for result in merged(*runs[::-1]).results] == targets[::-1]


def test_one_configuration_keeps_its_name_and_is_not_counted_twice(script_run, merged):
    record = merged(script_run("--lr 1"), script_run("--lr 1", devices=4))
    assert {result.target for result in record.results} == {"train.py"}
    assert record.run.notes[0].startswith("train.py on 2 devices; train.py on 4 devices: ")
    merged(script_run("--lr 1"), script_run("--lr 1", night=2), status=2)
