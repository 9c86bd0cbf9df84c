"""Runs data_recorder_cases.py in one interpreter that has torch."""

import os
import subprocess
from pathlib import Path

import pytest

import kvproof

pytestmark = pytest.mark.frameworks


def test_the_recorders_parts_for_loaders_and_schedules(python_with):
    command = [python_with("torch==2.13.0", "numpy"), "-B", Path(__file__).with_name("data_recorder_cases.py")]
    variables = {**os.environ, "PYTHONPATH": str(Path(kvproof.__file__).parents[1])}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert (done.returncode, "Ran 0 tests" in done.stderr) == (0, False), done.stderr
