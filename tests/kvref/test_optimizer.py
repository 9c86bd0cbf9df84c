"""What MXNet's records do not show of optimizers and schedules."""

import dataclasses
import json

import numpy as np
import pytest

import kvref
from kvref import optimizer
from kvref.errors import ArgumentError, DeviceError
from kvref.lr_scheduler import CosineScheduler, FactorScheduler, LRScheduler, MultiFactorScheduler, PolyScheduler
from kvref.optimizer.base import from_spec, to_spec

NAMES = ["sgd", "nag", "adam", "adamax", "ftml", "rmsprop", "adagrad", "test"]


def made(name, **options):
    return optimizer.create(name, **({"momentum": 0.5} if name in ("sgd", "nag") else {}), **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (2,)])
def test_apply_leaves_its_arguments_alone_and_counts_one(backend, name, shape):
    rule, device = made(name, multi_precision=True), kvref.devices(2)[1]
    weight, grad = (kvref.array(np.full(shape, x, "float16"), device) for x in (1, 4))
    state = rule.create_state(weight)
    held = [weight, grad, *state.arrays.values()]
    before = [kvref.to_numpy(each).tolist() for each in held]
    new_weight, new_state = rule.apply(weight, grad, state)
    assert [kvref.to_numpy(each).tolist() for each in held] == before
    assert (state.step, new_state.step, new_weight.dtype, new_weight.device) == (0, 1, np.float16, device)
    assert {(each.shape, each.dtype.name) for each in new_state.arrays.values()} == {(shape, "float32")}
    assert (kvref.to_numpy(new_state.arrays["master"]) != 1).all()


def test_apply_refuses_a_gradient_or_state_from_another_device(backend):
    here, there = (kvref.array([1], device) for device in kvref.devices(2))
    adam = made("adam")
    for grad, owner in (there, here), (here, there):
        with pytest.raises(DeviceError):
            adam.apply(here, grad, adam.create_state(owner))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "test"])
@pytest.mark.parametrize(("grad", "rate"), [(0, 0.1), (1, 0)])
def test_a_zero_gradient_or_rate_leaves_the_weight(name, grad, rate):
    rule, weight = made(name, learning_rate=rate), np.full(1, 2.0)
    assert rule.apply(weight, np.full(1, float(grad)), rule.create_state(weight))[0] == pytest.approx(2, abs=1e-15)


@pytest.mark.parametrize("name", NAMES)
def test_a_given_rate_is_the_schedules_base_and_an_unset_one_is_the_schedules_own(name):
    assert made(name, lr_scheduler=PolyScheduler(4, base_lr=0.5, pwr=1)).rate(2) == 0.25
    assert made(name, lr_scheduler=PolyScheduler(4, base_lr=0.5, pwr=1), learning_rate=4).rate(2) == 2
    assert made(name, lr_scheduler=CosineScheduler(4)).rate(0) == made(name).learning_rate


@pytest.mark.parametrize("factor", [0.95, 0.999, 1 / 3])
def test_a_factor_schedule_rounds_after_each_decay_as_mxnet_does(factor):
    each = FactorScheduler(2, factor, 0, base_lr=0.1)
    listed = MultiFactorScheduler(list(range(2, 1000, 2)), factor, base_lr=0.1)
    expected = 0.1
    for update in range(1, 1000, 2):
        assert each(update) == each(update + 1) == listed(update) == listed(update + 1) == expected
        expected *= factor


def test_a_factor_schedule_answers_for_any_update_and_has_no_floor_before_its_first_decay():
    assert FactorScheduler(1, 1 - 2**-50, base_lr=1)(2**50) == pytest.approx(np.exp(-1))
    assert [FactorScheduler(2, 0.5, 0.25, base_lr=0.125)(update) for update in range(4)] == [0.125] * 3 + [0.25]


def test_an_annealing_schedule_stays_at_its_end():
    assert [kind(10, final_lr=0.001)(40) for kind in (PolyScheduler, CosineScheduler)] == [0.001, 0.001]


@pytest.mark.parametrize("name", NAMES)
def test_an_optimizer_travels_as_json(name):
    schedule = MultiFactorScheduler([np.int64(2), 5], 0.5, warmup_steps=1)
    rule = made(name.upper(), learning_rate=np.float32(0.5), lr_scheduler=schedule)
    assert from_spec(json.loads(json.dumps(to_spec(rule)))) == rule


def test_a_users_optimizer_works_at_once_and_travels_when_registered(backend):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class SignDescent(optimizer.Optimizer):
        def formula(self, weight, grad, moments, *, lr, wd, step):
            return weight - lr * np.sign(grad)

    rule, weight = SignDescent(learning_rate=2), kvref.array([1, 1])
    assert kvref.to_numpy(rule.apply(weight, kvref.array([5, -5]), rule.create_state(weight))[0]).tolist() == [-1, 3]
    with pytest.raises(ArgumentError, match="register it"):
        to_spec(rule)
    optimizer.register(SignDescent)
    assert from_spec(to_spec(rule)) == optimizer.create("signdescent", learning_rate=2) == rule


def test_a_schedule_that_replaces_another_brings_its_base_rate():
    assert optimizer.Adam().replace(lr_scheduler=FactorScheduler(2, base_lr=0.5)).rate(1) == 0.5
    assert optimizer.Adam(learning_rate=2).replace(lr_scheduler=FactorScheduler(2)).rate(1) == 2
    assert optimizer.Adam().replace(lr_scheduler=FactorScheduler(2, base_lr=0.5), learning_rate=3).rate(1) == 3


def trained(rule, *grads, dtype="float32"):
    weight = kvref.Parameter("w", np.zeros(1, dtype))
    trainer = kvref.Trainer([weight], rule)
    for grad in grads:
        weight.set_grad(grad)
        trainer.step(1)
    return trainer, weight


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class HeavyBall(optimizer.Optimizer):
    def moment_names(self):
        return ("previous",)

    def formula(self, weight, grad, moments, *, lr, wd, step):
        previous, moments["previous"] = moments["previous"], weight
        return weight - grad + 0.5 * (weight - previous)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_formula_may_keep_the_weight_that_it_was_given(backend, dtype):
    _, weight = trained(HeavyBall(), [1], [1], dtype=dtype)
    assert kvref.to_numpy(weight.data()).tolist() == [-2.5]


@kvref.lr_scheduler.register
@dataclasses.dataclass(frozen=True)
class Halving(LRScheduler):
    def decayed(self, base, num_update):
        return base * np.exp2(-num_update)


@optimizer.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class InFloat64(optimizer.Optimizer):
    derived: float = dataclasses.field(default=1.0, init=False)

    def moment_names(self):
        return ("momentum",)

    def formula(self, weight, grad, moments, *, lr, wd, step):
        moments["momentum"] = 0.5 * moments["momentum"] - np.float64(lr) * grad
        return weight + moments["momentum"]


@pytest.mark.parametrize("rule", [optimizer.SGD(momentum=0.5), InFloat64()], ids=["schedule", "formula"])
def test_a_run_whose_own_code_computes_in_float64_can_be_resumed(simulated, tmp_path, rule):
    rule = rule.replace(learning_rate=1, lr_scheduler=Halving())
    trained(rule, [1])[0].save_checkpoint(tmp_path / "file")
    trainer, weight = trained(rule)
    trainer.load_checkpoint(tmp_path / "file")
    weight.set_grad([1])
    trainer.step(1)
    assert (kvref.to_numpy(weight.data()).tolist(), type(trainer.learning_rate)) == ([-1], float)


def keeping(name, value):
    class Keeping(HeavyBall):
        def formula(self, weight, grad, moments, *, lr, wd, step):
            moments[name] = value
            return weight

    return trained(Keeping(), [1])


MISTAKES = {
    "Mine cannot have an __init__": lambda: type("Mine", (optimizer.SGD,), {"__init__": print}),
    "Ours cannot have an __init__": lambda: type("Ours", (LRScheduler,), {"__init__": print}),
    "'sgd' is a built-in optimizer": lambda: optimizer.register(type("Sgd", (HeavyBall,), {"__module__": "mine"})),
    "in moment_names": lambda: keeping("unnamed", np.zeros(1)),
    "'previous' of Keeping needs its weight's shape": lambda: keeping("previous", 1.0),
    "Did you mean 'adam'": lambda: optimizer.create("adan"),
    "Did you mean 'momentum'": lambda: optimizer.create("sgd", momentun=0.9),
    "given twice": lambda: optimizer.create("sgd", wd=0.1, WD=0.2),
    "learning_rate must be at least 0": lambda: optimizer.create("sgd", learning_rate=-1),
    "finite number, not nan": lambda: optimizer.create("sgd", wd=float("nan")),
    "finite number, not '0.1'": lambda: optimizer.create("sgd", learning_rate="0.1"),
    "finite number, not 1000": lambda: optimizer.create("sgd", rescale_grad=10**400),
    "beta1 must be at least 0 and below 1": lambda: optimizer.create("adam", beta1=1),
    "clip_gradient must be above 0": lambda: optimizer.create("sgd", clip_gradient=0),
    "multi_precision must be True or False": lambda: optimizer.create("sgd", multi_precision="no"),
    "must be a kvref.lr_scheduler": lambda: optimizer.create("sgd", lr_scheduler=lambda n: 0.1),
    "holds a name and arguments": lambda: from_spec("sgd"),
    "Only a subclass": lambda: optimizer.register(dict),
    "step must be a whole number of at least 1": lambda: FactorScheduler(0),
    "factor must be at most 1": lambda: FactorScheduler(1, 2),
    "must rise": lambda: MultiFactorScheduler([3, 3]),
    "list of update numbers": lambda: MultiFactorScheduler(3),
    "max_update must be a whole number of at least 6": lambda: CosineScheduler(5, warmup_steps=5),
    "above base_lr": lambda: FactorScheduler(1, base_lr=0.1, warmup_begin_lr=1),
    "warmup_mode": lambda: FactorScheduler(1, warmup_mode="cubic"),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_wrong_argument_is_named(simulated, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        MISTAKES[complaint]()
