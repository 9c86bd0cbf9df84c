"""The options of `kvproof script`, from the config, from flags and from Python."""

import argparse
import os
import shlex
from pathlib import Path

import pytest

from kvproof.config import script
from kvproof.model.errors import UsageError
from kvproof.script import check
from kvproof.script.request import Request

OPTIONS = {"devices": (2, 3, 4), "steps": 5, "seed": 7, "deadline_s": 1.5, "cpu": True, "allow_writes": True}


def from_flags(words):
    parser = argparse.ArgumentParser()
    script.add_script_flags(parser.add_argument)
    return script.read_script_flags(vars(parser.parse_args(words)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table_the_flags_and_python_give_the_same_options():
    Path("kvproof.toml").write_text(
        "[Script]\ndevices = '2-4'\nSteps = '5'\nseed = 7.0\ndeadline-s = '1.5 s'\ncpu = 'yes'\nallow-writes = true"
    )
    assert script.read_script_table(None) == OPTIONS
    assert from_flags(shlex.split("--devices 2,3,4 --steps 5 --seed 7 --deadline 1.5 --cpu --allow-writes")) == OPTIONS
    assert script.read_script_keywords(**OPTIONS | {"devices": [4, 2, 3], "python": None}) == OPTIONS


def test_options_are_spelled_as_flags_that_give_them_again():
    assert from_flags(script.flags_of(script.ScriptOptions(**OPTIONS))) == OPTIONS
    request = Request(script="train", module=True, arguments=["a b"], devices=[2, 4], deadline_s=60.0)
    flags = "--devices 4 --steps 20 --deadline 60 --out kvproof-report-replay"
    assert request.replay_command(4) == f"kvproof script -m train {flags} -- 'a b'"


def test_no_config_and_no_table_leave_the_defaults():
    assert script.read_script_table(None) == {}
    Path("kvproof.toml").write_text("[targets.mine]\ndriver = 'absent.py'")
    assert script.read_script_table(".") == {}


def test_an_interpreter_is_relative_to_the_config():
    os.mkdir("project")
    Path("project/kvproof.toml").write_text("[script]\npython = 'env/bin/python'")
    assert script.read_script_table("project") == {"python": "project/env/bin/python"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("format = 2\n[script]", "has format 2"), ("[script]\n[Script]", "given twice"), ("script = 3", "not a table")],
)
def test_a_config_that_cannot_be_understood_is_refused(text, message):
    Path("kvproof.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        script.read_script_table(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps: 0 is not a whole number from 1"),
        ({"steps": True}, "steps: True is not"),
        ({"devices": range(2, 18)}, "from 1 to 16"),
        ({"devices": 1}, "a count of 2 or more"),
        ({"deadline_s": 0}, "deadline_s: 0 is not"),
        ({"intended": {"own-fault": "no"}}, "there is no cause 'own-fault'"),
    ],
)
def test_a_python_call_is_checked_as_a_config_is(options, message):
    with pytest.raises(UsageError, match=message):
        check("train", module=True, **options)
