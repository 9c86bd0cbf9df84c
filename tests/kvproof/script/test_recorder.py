"""Runs the recorder's unit tests, and mypy on it, in an interpreter that has torch."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks

ROOT = Path(__file__).parents[3]
TESTS = Path(__file__).with_name("recorder")


@pytest.fixture
def run(python_with):
    def module(*words):
        command = [python_with("pytest>=8.4", "mypy>=1.11", on_torch=True), "-B", "-m", *map(str, words)]
        variables = {**os.environ, "PYTHONPATH": str(ROOT / "harness")}
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr

    return module


def test_the_recorders_unit_tests_pass(run):
    run("pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", TESTS, TESTS)


def test_the_recorders_types_fit_torchs(run):
    run("mypy", "--config-file", "ci/mypy-recorder.toml")
