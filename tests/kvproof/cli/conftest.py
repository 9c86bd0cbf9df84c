import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from kvproof.cli import main

CONFIG = """\
devices = [1, 2, 4]
checks = ["aggregation.sum[int,push]", "replicas.broadcast[init]"]
{top}
[targets.mine]
driver = "kvproof_driver.py"
{target}
"""


class Ran(NamedTuple):
    status: int
    out: str
    err: str


class Project:
    """The current folder, as `kvproof init` leaves it, with a config of six cells."""

    def __init__(self, folder):
        self.folder = folder
        self.driver = folder / "kvproof_driver.py"
        self._skeleton = self.driver.read_text()
        self.configure()

    def configure(self, *, top="", target=""):
        (self.folder / "kvproof.toml").write_text(CONFIG.format(top=top, target=target))

    def edit_driver(self, old="", new=""):
        """Write the skeleton with one change, or with none."""
        assert old in self._skeleton
        self.driver.write_text(self._skeleton.replace(old, new, 1))

    def lose_the_fourth_device(self):
        self.edit_driver("sum(parts)", "sum(parts[:3])")

    def record(self, out="kvproof-report"):
        return json.loads((self.folder / out / "results.json").read_text())

    def verdicts(self, out="kvproof-report"):
        return {result["id"]: result["verdict"] for result in self.record(out)["results"]}

    def substance(self, out="kvproof-report"):
        """Return all that two runs of the same cells must share: the results but for their times, and the evidence."""
        results = [result | {"duration_s": 0} for result in self.record(out)["results"]]
        files = [self.folder / out / result["evidence"] for result in results if result["evidence"]]
        return sorted(results, key=lambda result: result["id"]), {file.name: file.read_text() for file in files}


@pytest.fixture
def kvproof(tmp_path, monkeypatch, capsys):
    """Give the command line, called in an empty folder. Commands that a test starts find this kvproof on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def call(*words):
        return Ran(main([str(word) for word in words]), *capsys.readouterr())

    return call


@pytest.fixture
def project(kvproof, tmp_path):
    assert kvproof("init").status == 0
    return Project(tmp_path)
