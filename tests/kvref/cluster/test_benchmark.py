"""The benchmark's own workings. Nothing here is timed."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_plays_a_distributed_job():
    figures = runpy.run_path(str(BENCHMARKS / "pushpull.py"))["play"]("kvref dist_sync", ["keys"])
    assert figures["keys"]["ms"] > 0


def test_it_stops_at_one_wrong_element_and_its_resnet_has_the_right_size():
    player = runpy.run_path(str(BENCHMARKS / "pushpull_player.py"))
    assert (len(player["resnet50_sizes"]()), sum(player["resnet50_sizes"]())) == (161, 25_557_032)
    pattern = np.arange(300_000, dtype="float32")
    seen = 2 * pattern + 3
    player["check"](seen, pattern, 2, 3)
    seen[-1] += 1
    with pytest.raises(SystemExit, match="a wrong sum"):
        player["check"](seen, pattern, 2, 3)
