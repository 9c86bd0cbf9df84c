import numpy as np
import pytest

import kvref
from kvref.errors import ArgumentError, StaleGradientError, StateError

on_either_site = pytest.mark.parametrize("on_store", [True, False])


def values(param):
    """Give the weight, on which all replicas must agree bit for bit."""
    replicas = [kvref.to_numpy(each) for each in param.list_data()]
    assert len({each.tobytes() for each in replicas}) == 1
    return replicas[0].tolist()


def give(param, *grads):
    for device, grad in zip(param.devices, grads, strict=False):
        param.set_grad(grad, device)


def pair(name="w", start=(0, 0), **options):
    return kvref.Parameter(name, start, kvref.devices(2), **options)


def sgd(params, on_store=None, momentum=0, **options):
    return kvref.Trainer(
        params, "sgd", {"learning_rate": 1, "momentum": momentum}, **options, update_on_kvstore=on_store
    )


@on_either_site
@pytest.mark.parametrize("count", [1, 2, 4])
def test_n_devices_do_what_plain_adam_does_on_the_whole_batch(store_type, count, on_store):
    random = np.random.RandomState(0)
    x, y, due = random.normal(size=(7, 3)), random.normal(size=7), np.ones(3)
    weight = kvref.Parameter("w", due, kvref.devices(count), lr_mult=2, wd_mult=0.5)
    options = {"learning_rate": 0.1, "wd": 0.2, "lr_scheduler": kvref.lr_scheduler.FactorScheduler(1, 0.5)}
    mean = square = 0
    with kvref.Trainer([weight], "adam", options, store_type, update_on_kvstore=on_store) as trainer:
        for step in (1, 2, 3):
            for i, device in enumerate(weight.devices):
                inputs, targets = kvref.array(x[i::count], device), kvref.array(y[i::count], device)
                weight.set_grad(inputs.T @ (inputs @ weight.data(device) - targets), device)
            trainer.step(7)
            grad = x.T @ (x @ due - y) / 7 + 0.1 * due
            mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
            due = due - 0.4 / 2**step * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * mean / (square**0.5 + 1e-8)
            # Some fifty float64 operations, each good to 1e-16.
            assert values(weight) == pytest.approx(due, abs=1e-13)
        assert {trainer.optimizer_state(weight, device).step for device in weight.devices} == {3}
        assert (trainer.num_update, trainer.learning_rate, trainer.update_on_kvstore) == (3, 0.025, on_store)


@on_either_site
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_replica_starts_from_the_first(backend, on_store, dtype):
    weight = pair(start=np.array([1, 2], dtype))
    buffer = pair("steps", np.array([2**40 + 1]), grad_req="null")
    for param in (weight, buffer):
        param.list_data()[1][...] = 9
    sgd([weight, buffer], on_store)
    assert (values(weight), values(buffer)) == ([1, 2], [2**40 + 1])


@on_either_site
def test_a_missing_gradient_is_refused_before_any_weight_changes(backend, on_store):
    a, b = pair("a"), pair("b")
    trainer = sgd([a, b], on_store, momentum=0.5)
    give(a, [1, 1], [2, 2])
    give(b, [4, 4])
    with pytest.raises(StaleGradientError, match="'b' on 1 of 2 devices"):
        trainer.step(1)
    assert (values(a), trainer.num_update) == ([0, 0], 0)
    trainer.step(1, ignore_stale_grad=True)
    assert (values(a), values(b)) == ([-3, -3], [-4, -4])
    with pytest.raises(StaleGradientError):
        trainer.step(1)
    give(a, [1, 0])
    trainer.step(1, ignore_stale_grad=True)
    assert (values(a), values(b), trainer.optimizer_state(b).step) == ([-5.5, -4.5], [-4, -4], 1)


@on_either_site
def test_a_parameter_that_sat_out_follows_the_schedule_of_the_others(simulated, on_store):
    a, b = pair("a"), pair("b", grad_req="null")
    options = {"learning_rate": 8, "lr_scheduler": kvref.lr_scheduler.FactorScheduler(1, 0.5)}
    trainer = kvref.Trainer({"b": b, "a": a, "tied": a}, "sgd", options, update_on_kvstore=on_store)
    for request in ("null", "null", "write"):
        b.grad_req = request
        for param in (a, b):
            give(param, [1, 0], [0, 1])
        trainer.step(1)
    assert (values(a), values(b)) == ([-14, -14], [-2, -2])


@on_either_site
def test_gradients_accumulate_until_a_step_uses_them(backend, on_store):
    weight = pair(grad_req="add")
    trainer = sgd([weight], on_store)
    for passes in (3, 1):
        for _ in range(passes):
            give(weight, [1, 0], [0, 2])
        trainer.step(passes)
    assert values(weight) == [-2, -4]


@on_either_site
def test_rate_batch_size_and_weights_may_change_between_steps(backend, on_store):
    weight = pair()
    trainer = sgd([weight], on_store, momentum=0.5)
    give(weight, [1, 1], [1, 1])
    trainer.step(1)
    trainer.set_learning_rate(8)
    weight.set_data([10, 20])
    give(weight, [1, 1], [1, 1])
    trainer.step(4)
    assert (values(weight), trainer.learning_rate) == ([5, 15], 8)


@on_either_site
def test_clipping_takes_the_norm_over_all_parameters_and_devices(backend, on_store):
    dense, table = pair("dense"), pair("table", np.zeros((3, 1), "float32"), grad_stype="row_sparse")
    trainer = sgd([dense, table], on_store, max_grad_norm=2.5)
    give(dense, [2, 7], [4, -7])
    give(table, kvref.RowSparse([1, 1], [[1], [3]], (3, 1)), kvref.RowSparse([1], [[4]], (3, 1)))
    assert trainer.step(2) == kvref.StepReport(grad_norm=5, skipped=False)
    assert (values(dense), values(table)) == ([-1.5, 0], [[0], [-2], [0]])


@on_either_site
def test_clipping_reserves_no_parameter_name(on_store):
    params = [pair(name) for name in ("w", "w:sum", "kvref:sum:0", "w" * 1024)]
    trainer = sgd(params, on_store, max_grad_norm=2.5)
    for param, grad in zip(params, (1, 2, 2, 4), strict=True):
        give(param, [grad, 0], [0, 0])
    assert trainer.step(1).grad_norm == 5
    assert [values(param) for param in params] == [[-0.5, 0], [-1, 0], [-1, 0], [-2, 0]]
    assert max(map(len, trainer.kvstore._layouts)) == 1024  # a longer key would not cross the wire


@on_either_site
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_nonfinite_element_makes_every_replica_skip(backend, on_store, bad):
    a, b = pair("a"), pair("b", grad_req="add")
    trainer = sgd([a, b], on_store, momentum=0.5, skip_nonfinite=True)
    for last, skipped in (bad, True), (1, False):
        give(a, [1, 1], [1, 1])
        give(b, [1, 1], [1, last])
        assert trainer.step(1).skipped == skipped
    assert (values(a), values(b), trainer.num_update, trainer.optimizer_state(a).step) == ([-2, -2], [-2, -2], 1, 1)


@on_either_site
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_master_weight_gathers_updates_too_small_for_sixteen_bits(backend, on_store, dtype):
    weight = pair(start=kvref.array([1, 1], dtype=dtype))
    options = {"learning_rate": 2**-13, "multi_precision": True}
    trainer = kvref.Trainer([weight], "sgd", options, update_on_kvstore=on_store)
    give(weight, [1, 1], [0, 0])
    trainer.step(1)
    assert values(weight) == [1, 1]
    weight.set_data([1, 3])
    give(weight, [0, 0], [0, 0])
    trainer.step(1)
    assert trainer.optimizer_state(weight).arrays["master"].tolist() == [1 - 2**-13, 3]


@on_either_site
def test_a_sum_beyond_float16_survives_until_it_is_rescaled(backend, on_store):
    weight = pair(start=np.zeros(1, "float16"))
    trainer = sgd([weight], on_store)
    give(weight, *[np.full(1, 2**15, "float16")] * 2)
    trainer.step(2**10)
    assert values(weight) == [-64]


def test_the_two_halves_of_a_step_let_the_sum_be_changed(backend):
    weight = pair()
    trainer = sgd([weight], False)
    give(weight, [1, 2], [10, 20])
    with pytest.raises(StateError, match="comes after allreduce_grads"):
        trainer.update(1)
    trainer.allreduce_grads()
    for again in (trainer.allreduce_grads, lambda: trainer.step(1)):
        with pytest.raises(StateError, match="summed over the replicas already"):
            again()
    for grad in weight.list_grad():
        grad *= 2
    trainer.update(1)
    assert values(weight) == [-22, -44]


def test_without_a_store_each_device_trains_alone(backend):
    weight = pair()
    trainer = sgd([weight], kvstore=None)
    give(weight, [1, 1], [2, 2])
    trainer.step(1)
    assert [kvref.to_numpy(each).tolist() for each in weight.list_data()] == [[-1, -1], [-2, -2]]


def test_a_row_sparse_weight_lives_in_the_store_and_outlives_its_trainers(backend):
    table = pair(start=np.ones((3, 1), "float32"), stype="row_sparse")
    for _ in range(2):
        trainer = sgd([table])
        give(table, kvref.RowSparse([2], [[1]], (3, 1)), kvref.RowSparse([0, 2], [[10], [100]], (3, 1)))
        trainer.step(1)
    trainer.close()
    rows = table.row_sparse_data([2, 0], table.devices[1])
    assert (rows.device, kvref.to_numpy(rows).tolist()) == (table.devices[1], [[-19], [0], [-201]])
    with pytest.raises(StateError, match="row_sparse_data"):
        table.list_data()


def test_a_row_sparse_weight_that_went_with_its_store_is_not_mistaken_for_its_start(simulated):
    table = pair(start=np.ones((1, 1), "float32"), stype="row_sparse")
    with kvref.create() as store:
        trainer = sgd([table], kvstore=store)
        give(table, *[kvref.RowSparse([0], [[1]], (1, 1))] * 2)
        trainer.step(1)
    trainer.close()
    for use in (lambda: table.row_sparse_data([0], table.devices[0]), lambda: sgd([table])):
        with pytest.raises(StateError, match="lost with its store"):
            use()
    table.set_data([[7]])
    assert kvref.to_numpy(table.row_sparse_data([0], table.devices[0])).tolist() == [[7]]


@on_either_site
def test_compression_that_is_set_later_cannot_hide_a_nonfinite_gradient(simulated, on_store):
    weight = pair()
    trainer = sgd([weight], on_store, skip_nonfinite=True)
    trainer.kvstore.set_gradient_compression({"type": "2bit"})
    give(weight, [np.nan, 1], [1, 1])
    with pytest.raises(ArgumentError, match="compression hides"):
        trainer.step(1)
    assert values(weight) == [0, 0]


def test_a_second_trainer_takes_over_and_may_reuse_the_optimizer(simulated):
    weight = pair()
    old = sgd([weight])
    give(weight, [4, 4], [4, 4])
    old.step(4)
    new = kvref.Trainer([weight], old.optimizer)
    give(weight, [4, 4], [4, 4])
    with pytest.raises(StateError, match="newer one"):
        old.step(4)
    old.close()
    new.step(4)
    assert values(weight) == [-4, -4]


def test_a_second_trainer_takes_over_a_row_sparse_weight_as_the_first_has_trained_it(simulated):
    table = kvref.Parameter("t", np.zeros((3, 1), "float32"), stype="row_sparse")
    trainers = []
    for _ in range(2):
        trainers.append(sgd([table]))
        table.set_grad(kvref.RowSparse([1], np.ones((1, 1), "float32"), (3, 1)))
        trainers[-1].step(1)
    with pytest.raises(StateError, match="newer one"):
        trainers[0].step(1)
    assert kvref.to_numpy(table.row_sparse_data([0, 1]).data).tolist() == [[0], [-2]]


@pytest.mark.parametrize("kvstore", [None, "device"])
def test_with_no_store_update_on_kvstore_is_false(simulated, kvstore):
    trainer = kvref.Trainer([kvref.Parameter("w", [0])], "sgd", kvstore=kvstore)
    assert trainer.kvstore is None and trainer.update_on_kvstore is False


def test_closing_leaves_a_given_store_open_and_closes_its_own(simulated):
    given = kvref.create("device")
    with sgd([pair()], kvstore=given), sgd([pair()]) as owner:
        pass
    given.barrier()
    with pytest.raises(StateError, match="closed"):
        owner.kvstore.barrier()


@on_either_site
def test_a_refused_trainer_leaves_a_given_store_as_it_was(simulated, on_store):
    store, value = kvref.create("device"), np.full(2, 7, "float32")
    store.init("w", value)
    with pytest.raises(StateError, match="already initialised"):
        sgd([pair()], on_store, kvstore=store, compression_params={"type": "2bit"})
    store.pushpull("w", value)
    assert value.tolist() == [7, 7]


def with_optimizer():
    store = kvref.create()
    store.set_optimizer(kvref.optimizer.SGD())
    return store


def scheduled():
    return kvref.Trainer([pair()], "sgd", {"lr_scheduler": kvref.lr_scheduler.FactorScheduler(1)})


TWO_BIT = {"type": "2bit"}
MISTAKES = {
    "one or more kvref.Parameter": lambda w, t: sgd([]),
    "list or dict": lambda w, t: sgd(w),
    "Two parameters are named 'w'": lambda w, t: sgd([w, pair()]),
    "same devices": lambda w, t: sgd([w, kvref.Parameter("v", [0])]),
    "Unknown optimizer None": lambda w, t: kvref.Trainer([w], None),
    "has its own": lambda w, t: kvref.Trainer([w], t.optimizer, {"wd": 1}),
    "Did you mean 'device'": lambda w, t: sgd([w], kvstore="devices"),
    "update_on_kvstore must be True or False": lambda w, t: sgd([w], "False"),
    "need a kvstore": lambda w, t: sgd([w], True, kvstore=None),
    "asynchronous store": lambda w, t: sgd([w], False, kvstore="dist_async"),
    "does not compress": lambda w, t: sgd([w], kvstore="local", compression_params=TWO_BIT),
    "compression hides": lambda w, t: sgd([w], compression_params=TWO_BIT, max_grad_norm=1),
    "brings its own optimizer": lambda w, t: sgd([w], kvstore=with_optimizer()),
    "has its settings already": lambda w, t: sgd([w], kvstore=kvref.create(), settings={}),
    "batch_size must be above 0": lambda w, t: t.step(0),
    "batch_size must be a finite": lambda w, t: t.step(None),
    "ignore_stale_grad must be True or False": lambda w, t: t.step(1, "no"),
    "needs update_on_kvstore=False": lambda w, t: t.allreduce_grads(),
    "lr must be at least 0": lambda w, t: t.set_learning_rate(-1),
    "follows the optimizer's lr_scheduler": lambda w, t: scheduled().set_learning_rate(1),
    "not one of this Trainer's": lambda w, t: t.optimizer_state(pair()),
    "name one, not None": lambda w, t: w.set_grad([9, 9]),
    r"not device\(2\)": lambda w, t: w.data(kvref.devices(3)[2]),
    r"this gradient has \(1,\)": lambda w, t: give(w, [9]),
    "cannot be read as an array": lambda w, t: give(w, [9, None]),
    r"this value has \(\)": lambda w, t: w.set_data(9),
    "Unknown grad_req": lambda w, t: setattr(w, "grad_req", "sum"),
    "needs grad_req='null'": lambda w, t: pair(start=np.zeros(2, "int32")),
    "needs a kvref.RowSparse": lambda w, t: give(pair(grad_stype="row_sparse"), [1, 1]),
    "distinct devices": lambda w, t: kvref.Parameter("v", [0], kvref.devices(1) * 2),
    "name is a str": lambda w, t: pair(3),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_is_named_and_the_step_can_still_be_taken(simulated, complaint):
    weight = pair()
    trainer = sgd([weight])
    give(weight, [1, 2], [10, 20])
    with pytest.raises((ArgumentError, StateError), match=complaint):
        MISTAKES[complaint](weight, trainer)
    trainer.step(1)
    assert values(weight) == [-11, -22]
