"""The checks of aggregation through a trainer, on a user's numpy driver that has no store and default conventions."""

import json

import pytest

from kvproof.cli import main

DRIVER = """
import numpy as np

from kvproof.guest import Driver, KVStore, Trainer

# Each is given every device's summed gradient, and the samples of one device.
MEANS = {
    "divides_first": lambda sums, size: sum(each / (size * len(sums)) for each in sums),
    "adds_wide": lambda sums, size: sum(each.astype("float64") for each in sums) / (size * len(sums)),
    "adds_sums": lambda sums, size: sum(sums) / (size * len(sums)),
    "adds_means": lambda sums, size: sum(each / size for each in sums) / len(sums),
    "sends_float16": lambda sums, size: sum((each / (size * len(sums))).astype("float16") for each in sums),
}


class Plain(Trainer):
    def __init__(self, world, setup):
        super().__init__(world, setup)
        self.values = {name: start.astype(setup.dtype) for name, start in setup.starts[0].items()}
        self.owners = {each.name: each.tied_to or each.name for each in setup.parameters}

    def step(self, window):
        (batches,) = window.passes
        for name, weight in self.values.items():
            uses = [use for use, owner in self.owners.items() if owner == name]
            sums = [sum(batch.gradient(use, weight) for use in uses) for batch in batches]
            mean = MEANS[self.world.kvstore](sums, len(batches[0].samples)).astype(weight.dtype)
            weight -= self.setup.optimizer.options["learning_rate"] * mean

    def weights(self):
        return [{name: self.values[owner].copy() for name, owner in self.owners.items()}] * self.world.devices


class Mine(Driver):
    def kvstores(self):
        return dict.fromkeys(MEANS, KVStore(trainer=Plain, features=("float16", "float64", "tied")))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    (folder / "driver.py").write_text(DRIVER)
    (folder / "kvproof.toml").write_text('devices = [2, 3, 4, 7, 8]\n[targets.mine]\ndriver = "driver.py"\n')
    checks = "aggregation.gradient_overflow,aggregation.gradient_underflow,aggregation.gradient_precision"
    main(["run", "--config", str(folder / "kvproof.toml"), "--check", checks, "-n", "1", "--out", str(folder / "out")])
    return json.loads((folder / "out" / "results.json").read_text())["results"]


def verdicts(results, kvstore, label):
    return [each["verdict"] for each in results if each["kvstore"] == kvstore and each["id"].endswith(label)]


@pytest.mark.parametrize("kvstore", ["divides_first", "adds_wide"])
def test_a_sound_mean_passes(results, kvstore):
    judged = [each for each in results if each["kvstore"] == kvstore and each["verdict"] != "skip"]
    assert len(judged) == 28
    assert [each["id"] for each in judged if each["verdict"] != "pass"] == []


@pytest.mark.parametrize(
    ("kvstore", "label"),
    [
        ("adds_sums", "overflow[two-samples]"),
        ("adds_sums", "overflow[tied]"),
        ("adds_means", "overflow[tied]"),
        ("sends_float16", "precision[float32]"),
        ("sends_float16", "precision[float64]"),
    ],
)
def test_an_unsound_mean_fails_on_any_number_of_devices(results, kvstore, label):
    assert verdicts(results, kvstore, label) == ["fail"] * 5


def test_a_sum_of_means_overflows_from_three_devices_with_no_tied_weight(results):
    assert sorted(verdicts(results, "adds_means", "overflow[two-samples]")) == ["fail"] * 4 + ["pass"]
