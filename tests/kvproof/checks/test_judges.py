"""Missing or weak evidence is never a pass. `kvproof selftest` shows what each check catches."""

import numpy as np
import pytest

from kvproof.checks.judges import judge
from kvproof.guest.protocol import store_scenario as store
from kvproof.guest.protocol import training_scenario as training
from kvproof.guest.protocol.operations import ArraySpec, Optimizer
from kvproof.model.errors import CannotTell
from kvproof.model.history import History, Mishap, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.scenario import Play


def summing(large=3, dtype="float32"):
    recipes = {
        "a": ArraySpec((2,), low=large, high=large, dtype=dtype),
        "b": ArraySpec((2,), low=1, high=1, dtype=dtype),
    }
    operations = (
        *(store.Create(name, recipe, device) for device, (name, recipe) in enumerate(recipes.items())),
        store.Call("init", (0,), (("a",),)),
        store.Call("pushpull", (0,), (("a", "b"),), (("a", "b"),)),
        store.Read("b"),
    )
    return [Play(2, 1, store.StoreScenario((operations,)))]


def read(*values, mishaps=()):
    return [History({Place(4, 0, 0, "value"): np.array(values, "float32")} if values else {}, list(mishaps))]


def stepping():
    weight = training.Parameter("w", ArraySpec((1,)), targets=(8, 8))
    train = training.Train((((training.Batch((0,)), training.Batch((1,))),),))
    return [Play(2, 1, training.TrainingScenario((weight,), Optimizer("sgd", {"learning_rate": 0.5}), (train,)))]


def stepped(*steps):
    return [
        History(
            {
                Place(0, step, 0, "weights"): [{} if value is None else {"w": np.float32([value])} for value in values]
                for step, values in enumerate(steps)
            }
        )
    ]


@pytest.mark.parametrize(
    ("rows", "values", "cause"),
    [
        ([0, 2], [3, 0], None),
        ([0], [3], None),
        ([0], [4], "wrong-start"),
        ([0, 2], [3, 3], "wrong-start"),
        ([2], [0], "wrong-rows"),
        ([], [], "wrong-rows"),
        ([0, 1], [3, 0], "wrong-rows"),
        ([0, 0], [3, 3], "wrong-rows"),
        ([2, 0], [0, 3], "wrong-rows"),
    ],
)
def test_a_sparse_pull_may_leave_out_only_rows_that_are_zero(rows, values, cause):
    operations = (
        store.Create("a", ArraySpec((3, 1), low=3, high=3, rows=(0,)), None),
        store.Call("init", (0,), (("a",),)),
        store.Call("row_sparse_pull", (0,), outs=(("a",),), rows=(0, 2)),
        store.Read("a"),
    )
    seen = {Place(3, 0, 0, "rows"): rows, Place(3, 0, 0, "value"): np.float32(values).reshape(-1, 1)}
    finding = judge([Play(1, 1, store.StoreScenario((operations,)))], [History(seen)], Capabilities())
    assert getattr(finding, "cause", None) == cause


def test_right_histories_pass():
    assert judge(summing(), read(4, 4), Capabilities()) == Pass({"pulled values": 1})
    assert judge(stepping(), stepped((4, 4)), Capabilities()) == Pass({"weights": 2, "weight changes": 2})


@pytest.mark.parametrize(
    ("values", "cause"),
    [((4, np.nextafter(np.float32(4), 5)), "wrong-sum"), ((4, np.nan), "non-finite"), ((4, 4, 4), "wrong-sum")],
)
def test_one_bit_a_nan_or_a_wrong_shape_fails(values, cause):
    assert judge(summing(), read(*values), Capabilities()).cause == cause


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([(8, 8)], "wrong-update"),
        ([(4, 4.000001)], "replicas-differ"),
        ([(np.nan, np.nan)], "non-finite"),
        ([], "update-count"),
        ([(4, 4), (6, 6)], "update-count"),
    ],
)
def test_a_wrong_drifting_missing_or_extra_step_fails(steps, cause):
    assert judge(stepping(), stepped(*steps), Capabilities()).cause == cause


def test_a_missing_observation_cannot_be_judged():
    with pytest.raises(CannotTell):
        judge(summing(), read(), Capabilities())


@pytest.mark.parametrize("values", [(None, 4), (4, None)])
def test_a_parameter_that_any_replica_leaves_out_cannot_be_judged(values):
    with pytest.raises(CannotTell, match="lacks 'w'"):
        judge(stepping(), stepped(values), Capabilities())


def test_a_bound_that_would_hide_a_replica_is_no_pass():
    with pytest.raises(CannotTell, match="too wide to tell right from wrong"):
        judge(summing(2048, "float16"), read(2048, 2048), Capabilities())


def test_a_crash_fails_even_after_right_values_and_names_its_place():
    finding = judge(summing(), read(4, 4, mishaps=[Mishap("crashed", 0, 3, "rank 0 was killed")]), Capabilities())
    assert (finding.cause, finding.message) == ("crashed", "in pushpull of key 0: rank 0 was killed")
