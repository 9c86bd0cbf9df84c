"""Runs whose driver says that it sees GPUs. No card is used: this is about sharing them out, and saying so."""

import pytest

CARDS = """\
class MyDriver(Driver):
    def gpus(self):
        return {count}

    def join(self, world):
        import os
        with open(__file__ + ".joined", "a") as log:
            print(world.devices, world.gpus, os.environ["CUDA_VISIBLE_DEVICES"], file=log)
        return world.ranks
"""


@pytest.fixture
def with_cards(project, monkeypatch):
    monkeypatch.setenv("KVPROOF_CACHE", str(project.folder / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    return lambda count: project.edit_driver("class MyDriver(Driver):\n", CARDS.format(count=count))


def test_worlds_start_largest_first_with_their_own_cards_and_a_lost_card_is_named(kvproof, project, with_cards):
    def modes():
        return {result["devices"]: result["device_mode"] for result in project.record()["results"]}

    with_cards(2)
    assert kvproof("run", "-n", 0, "--archive", "archive", "--require-gpus", 2).status == 0
    assert modes() == {1: "gpu", 2: "gpu", 4: "gpu-shared"}
    assert (project.folder / "kvproof_driver.py.joined").read_text().splitlines() == ["4 2 5,7", "2 2 5,7", "1 1 5"]

    with_cards(1)
    ran = kvproof("run", "-n", 0, "--archive", "archive")
    assert modes() == {1: "gpu", 2: "gpu-shared", 4: "gpu-shared"}
    assert "machine changed: mine: GPUs seen: 2 -> 1" in ran.out
    assert kvproof("run", "-n", 0, "--require-gpus", 2).status == 3
