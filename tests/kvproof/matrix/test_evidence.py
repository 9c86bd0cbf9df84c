"""What a pass says, and what is no pass, on a user's driver that withholds or refuses on request."""

import sys

import pytest

from kvproof.checks.registry import cells_of
from kvproof.execution.target_process import TargetProcess
from kvproof.guest.protocol.operations import ArraySpec
from kvproof.guest.protocol.store_scenario import Call, Create, StoreScenario
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Target, WorldKey
from kvproof.model.errors import CannotTell
from kvproof.model.scenario import Play

DRIVER = """
import numpy as np
from kvproof.guest import Driver, KVStore, Stock, Store, Trainer

def refuse():
    raise ValueError("no")

class Sums(Store):
    def init(self, keys, values):
        self.held = {key: value.copy() for key, value in zip(keys, values)}

    def check(self, key, parts):
        if parts[0].shape != self.held[key].shape:
            refuse()

    def push(self, keys, values):
        for key, parts in zip(keys, values):
            self.check(key, parts)
            self.held[key] = sum(parts)

    def pull(self, keys, outs):
        for key, each in zip(keys, outs):
            for out in each:
                out[...] = self.held[key]

class Steps(Trainer):
    def __init__(self, world, setup):
        super().__init__(world, setup)
        self.held = dict(setup.starts[0])
        self.check()

    def check(self):
        if self.setup.update_on_kvstore is False:
            refuse()

    def step(self, window):
        [[batch]], rate = window.passes, self.setup.optimizer.options["learning_rate"]
        self.held = {name: w - rate * batch.gradient(name, w) / window.samples for name, w in self.held.items()}

    def weights(self):
        return [self.held]

    def gradients(self):
        return [{}]

class Constant(Stock):
    def update(self):
        return self.plain("float32")

    def plain(self, dtype):
        return {"weight": np.full(3, 0.1, dtype)}, np.dtype(dtype).type(0.1)

FEATURES = ["refusals"]

class Mine(Driver):
    def probe(self, world):
        return 1

    def communicators(self, world):
        return 1

    def kvstores(self):
        return {
            "sync": KVStore(store=Sums, trainer=Steps, stock=Constant, features=FEATURES, entry_points={"a": id}),
            "async": KVStore(trainer=Steps, features=["update_on_kvstore"], distributed=True, asynchronous=True),
        }
"""
FLAG = "async/d1/w2/flags.update_on_kvstore[false]"
SHAPE = "sync/d2/w1/protocol.refusals[push-shape]"


@pytest.fixture
def result_of_cell(tmp_path):
    def run(cell_id, change="", scenario=None):
        (tmp_path / "driver.py").write_text(f"{DRIVER}\n{change}\n")
        target = Target(name="mine", driver=str(tmp_path / "driver.py"), python=sys.executable)
        with TargetProcess(target) as host:
            description = host.describe()
        kvstore, devices, workers, _ = cell_id.split("/")
        cells = cells_of(WorldKey("mine", kvstore, int(devices[1:]), int(workers[1:])), description.kvstores[kvstore])
        with Runner(target, description, seed=0) as runner:
            cell = next(cell for cell in cells if cell.id == f"mine/{cell_id}")
            if scenario:
                return runner.run_plays(cell, [Play(cell.world.devices, 1, scenario)], confirm=False)
            return runner.run(cell, confirm=False)[0]

    return run


def test_a_pass_counts_what_was_compared_and_names_what_was_not_seen(result_of_cell):
    result = result_of_cell("sync/d1/w1/equivalence.step[sgd]")
    assert (result.verdict, set(result.compared)) == ("pass", {"weights", "weight changes"})
    assert result.message.endswith("no gradients were seen")


@pytest.mark.parametrize("cell", [FLAG, SHAPE, "sync/d2/w1/protocol.refusals[unknown-key]"])
def test_a_driver_that_declares_no_types_can_still_refuse(result_of_cell, cell):
    result = result_of_cell(cell)
    assert result.verdict == "pass" and result.compared["refusals"] > 0


@pytest.mark.parametrize(
    ("cell", "change", "verdict", "said"),
    [
        (FLAG, "refuse = lambda: misspelt", "error", "NameError"),
        (FLAG, "refuse = lambda: {}['option']", "fail", "That is no refusal"),
        (SHAPE, "refuse = lambda argument: None", "fail", "That is no refusal"),
        (SHAPE, "Mine.refusal_types = (OSError,)", "fail", "`refusal_types` are OSError"),
        (FLAG, "Steps.check = lambda self: refuse()", "fail", "with nothing to refuse"),
        (FLAG, "Steps.check = print\nSteps.step = lambda self, window: refuse()", "fail", "with nothing to refuse"),
        (SHAPE, "Sums.check = lambda self, key, parts: refuse()", "fail", "ValueError"),
        (SHAPE, "Sums.check = lambda self, key, parts: len(parts) == 2 or refuse()", "fail", "raised no error"),
        (
            SHAPE,
            "Sums.check = lambda self, key, parts: len(parts) == 2 or refuse()\nFEATURES.append('long_lists')",
            "fail",
            "ValueError",
        ),
    ],
)
def test_an_error_that_is_not_about_the_mistake_is_no_refusal(result_of_cell, cell, change, verdict, said):
    result = result_of_cell(cell, change)
    assert result.verdict == verdict and said in result.message


@pytest.mark.parametrize(("change", "verdict"), [("", "pass"), ("Sums.push = lambda *_: refuse()", "fail")])
def test_a_saved_scenario_with_no_sound_push_gets_a_control(result_of_cell, change, verdict):
    start = Create("start", ArraySpec((1,)), 0), Call("init", (0,), (("start",),))
    wrong = Create("long", ArraySpec((2,)), 0), Call("push", (0,), (("long",),), refused="another shape")
    result = result_of_cell(SHAPE.replace("d2", "d1"), change, StoreScenario(((*start, *wrong),)))
    assert result.verdict == verdict
    assert ("with nothing to refuse" in result.message) == (verdict == "fail")


@pytest.mark.parametrize(
    ("change", "cause"),
    [("", "nothing-compared"), ("counts = iter([0])\nMine.communicators = lambda self, world: next(counts, 1)", None)],
)
def test_a_job_is_built_once_only_if_it_is_seen_to_be_built(result_of_cell, change, cause):
    assert result_of_cell("sync/d2/w1/init.once", change).cause == cause


@pytest.mark.parametrize("quantity", ["loss", "norm"])
def test_a_report_that_no_rank_knows_is_no_pass(result_of_cell, quantity):
    change = f"Steps.{quantity} = lambda self: None\nFEATURES.append('clip_norm')"
    clips = """
def step(self, window):
    [[batch]] = window.passes
    means = {name: batch.gradient(name, w) / window.samples for name, w in self.held.items()}
    factor = min(1, (self.setup.clip_norm or np.inf) / np.sqrt(sum((each**2).sum() for each in means.values())))
    self.held = {name: w - 0.125 * factor * means[name] for name, w in self.held.items()}
Steps.step = step
"""
    assert result_of_cell(f"sync/d1/w1/metrics.{quantity}", change + clips).cause == "nothing-compared"


def test_refusal_types_that_are_no_exceptions_are_a_breach_of_the_contract(result_of_cell):
    with pytest.raises(CannotTell, match="a tuple of exception classes"):
        result_of_cell(SHAPE, "Mine.refusal_types = ValueError")


@pytest.mark.parametrize("check", ["equivalence.stock", "metrics.stock_loss"])
def test_a_stock_model_that_returns_constants_agrees_with_nothing(result_of_cell, check):
    result = result_of_cell(f"sync/d1/w1/{check}[classifier]")
    assert result.verdict == "error" and "whatever `self.scenario.rows` holds" in result.message
