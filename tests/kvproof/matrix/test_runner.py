"""From a cell to its verdict, in real processes, on a small store that misbehaves on request."""

import sys

import pytest

from kvproof.execution.target_process import TargetProcess
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Cell, Target, WorldKey

DRIVER = """
import os, signal, time
from pathlib import Path
from kvproof.guest import Driver, KVStore, Stock, Store, Unobservable

HERE = Path(__file__).parent

def note(name):
    with open(HERE / name, "a") as file:
        file.write("x")
    return len((HERE / name).read_text())

class Sums(Store):
    def init(self, keys, values):
        self.held = {key: value.copy() for key, value in zip(keys, values)}

    def push(self, keys, values):
        self.held.update((key, sum(each)) for key, each in zip(keys, values))
        exec(os.environ["ON_PUSH"])

    def pull(self, keys, outs):
        for key, each in zip(keys, outs):
            for out in each:
                out[...] = self.held[key]

class NoBaseline(Stock):
    def update(self):
        return {}, 0.0

    def plain(self, dtype):
        return 1 / 0

class Small(Driver):
    def kvstores(self):
        return {"small": KVStore(store=Sums, stock=NoBaseline), "cards": KVStore(store=Sums, own_gpus=True)}

    def gpus(self):
        return 1

    def join(self, world):
        self.number = os.environ["WORLD"] = str(note("joins"))
        return eval(os.environ["ON_JOIN"])
"""
SUM = ("aggregation.sum", ("int", "push"))


@pytest.fixture
def results(tmp_path):
    def run(*cells, on_push="", on_join="1", kvstore="small", deadline_s=60):
        (tmp_path / "driver.py").write_text(DRIVER)
        target = Target(
            name="mine",
            driver=str(tmp_path / "driver.py"),
            python=sys.executable,
            variables={"ON_PUSH": on_push, "ON_JOIN": on_join},
            deadline_s=deadline_s,
        )
        with TargetProcess(target) as host:
            description = host.describe()
        with Runner(target, description, seed=0) as runner:
            return [runner.run(Cell(WorldKey("mine", kvstore, 2, 1), *cell)) for cell in cells]

    return run


def joins(folder):
    return len((folder / "joins").read_text())


def test_passing_cells_share_a_world_and_a_missing_feature_is_a_skip_with_its_reason(results, tmp_path):
    (first, evidence), (skipped, _), (last, _) = results(SUM, ("aggregation.average", ()), SUM)
    assert (first.verdict, evidence, last.verdict, joins(tmp_path)) == ("pass", None, "pass", 1)
    assert (skipped.verdict, skipped.message) == ("skip", "the driver does not offer `average(keys, values, outs)`")


def test_a_failure_is_played_again_in_a_fresh_world_and_keeps_its_scenario(results, tmp_path):
    [(result, evidence)] = results(SUM, on_push="self.held[keys[0]] *= 2")
    assert (result.verdict, result.plays, result.flaky) == ("fail", ("wrong-sum", "wrong-sum"), False)
    assert (evidence.check, evidence.variant, joins(tmp_path)) == ("aggregation.sum", "int,push", 2)


def test_a_failure_that_does_not_return_is_still_a_failure(results):
    [(result, _)] = results(SUM, on_push="self.held[keys[0]] *= 1 + (os.environ['WORLD'] == '1')")
    assert (result.verdict, result.plays, result.flaky) == ("fail", ("wrong-sum", "pass"), True)


@pytest.mark.parametrize(
    ("on_push", "verdict", "cause", "said"),
    [
        ("raise ValueError('no room')", "fail", "raised", "no room"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "fail", "crashed", "SIGSEGV"),
        ("os._exit(0)", "fail", "crashed", "rank 0"),
        ("raise Unobservable('out of sight')", "skip", "unobservable", "out of sight"),
        ("import no_such_module", "error", "cannot-tell", "no_such_module"),
    ],
)
def test_what_goes_wrong_in_the_target_becomes_a_verdict(results, on_push, verdict, cause, said):
    [(result, _)] = results(SUM, on_push=on_push)
    assert (result.verdict, result.cause) == (verdict, cause)
    assert said in result.message


def test_a_plain_loop_that_raises_is_no_failure_of_the_target(results):
    [(result, _)] = results(("equivalence.stock", ("classifier",)))
    assert (result.verdict, "plain() raised ZeroDivisionError" in result.message) == ("error", True)


def test_a_hang_ends_at_the_deadline_and_a_world_that_keeps_hanging_is_given_up(results):
    found = [result for result, _ in results(*[SUM] * 4, on_push="time.sleep(600)", deadline_s=0.2)]
    assert [(result.verdict, result.cause) for result in found] == [*[("fail", "hung")] * 3, ("error", "cannot-tell")]


@pytest.mark.parametrize(("on_join", "verdict", "said"), [("3", "error", "a world of 3"), ("1 / 0", "fail", "joining")])
def test_a_world_that_cannot_start_is_tried_twice_and_no_cell_of_it_passes(results, tmp_path, on_join, verdict, said):
    found = [result for result, _ in results(*[SUM] * 4, on_join=on_join)]
    assert [(result.verdict, said in result.message) for result in found] == [(verdict, True)] * 4
    assert joins(tmp_path) == 2


def test_a_store_that_needs_a_card_for_each_device_is_skipped_on_a_shared_one(results):
    [(result, _)] = results(SUM, kvstore="cards")
    assert (result.verdict, result.message) == ("skip", "cards needs a GPU for each of 2 devices")
