"""These tests import torch, so ../test_recorder.py runs them in an interpreter that has it."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
