"""The verbs of the stores of one process."""

import numpy as np
import pytest

import kvref
from kvref.errors import ArgumentError, StateError, WorkspaceError

COUNTS = [1, 2, 4]
sgd = kvref.optimizer.SGD


def read(store, key, shape=(3,), dtype="float32"):
    out = np.empty(shape, dtype)
    store.pull(key, out=out)
    return out.tolist()


def shares(count, dtype="float32"):
    """Each digit of the sum shows one device."""
    return [kvref.array(np.array([1, 2, 3], dtype) * 10**i, d) for i, d in enumerate(kvref.devices(count))]


def total(count):
    return [int("1" * count) * k for k in (1, 2, 3)]


@pytest.fixture
def store(store_type):
    with kvref.create(store_type) as made:
        made.init("w", np.zeros(3, "float32"))
        yield made


def test_a_push_replaces_the_value_by_the_sum_whatever_came_before(store):
    for count in (2, 4, 1, 3):
        values = shares(count)
        store.pushpull("w", values)
        assert [kvref.to_numpy(each).tolist() for each in values] == [total(count)] * count
        assert read(store, "w") == total(count)


@pytest.mark.parametrize("count", COUNTS)
def test_the_store_and_the_caller_share_no_memory(store, count):
    values, start = shares(count), np.ones(3, "float32")
    store.init("v", start)
    store.push("w", values)
    assert kvref.to_numpy(values[0]).tolist() == [1, 2, 3]
    start += 1
    values[0] += 1
    assert (read(store, "v"), read(store, "w")) == ([1, 1, 1], total(count))


@pytest.mark.parametrize("count", COUNTS)
def test_an_updater_gets_one_sum_on_the_device_of_the_stored_value(store, count):
    places = []

    def subtract(key, summed, stored):
        places.append((key, isinstance(stored, kvref.Array)))
        stored -= summed

    store.set_updater(subtract)
    store.push("w", shares(count))
    assert places == [("w", store.type != "local")]
    assert read(store, "w") == [-x for x in total(count)]


@pytest.mark.parametrize("count", COUNTS)
def test_an_optimizer_counts_one_update_for_each_push(store, count):
    store.set_optimizer(sgd(learning_rate=1, lr_scheduler=kvref.lr_scheduler.FactorScheduler(1, 0.5)))
    assert store.optimizer_state("w") is None
    for _ in range(3):
        store.push("w", shares(count))
    assert (store.optimizer_state("w").step, read(store, "w")) == (3, [-1.75 * x for x in total(count)])
    store.set_optimizer(sgd())
    assert store.optimizer_state("w") is None


def test_a_key_listed_twice_has_all_its_values_summed(store):
    store.broadcast("v", np.ones(3, "float32"), out=(outs := shares(2)))
    values = shares(4)
    store.push(["w", "v", "w"], [values[:3], outs, values[3]])
    assert (read(store, "w"), read(store, "v")) == (total(4), [2, 2, 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_and_shape_is_summed(store, dtype, shape):
    values = [kvref.array(np.full(shape, 2**i), d, dtype) for i, d in enumerate(kvref.devices(3))]
    store.init("x", values[0])
    store.pushpull("x", values)
    for value in values:
        assert (value.shape, value.dtype.name) == (shape, dtype)
        assert (kvref.to_numpy(value) == 7).all()


def test_strided_values_and_outputs_are_read_and_written_in_place(store):
    tables = [kvref.array(np.arange(6, dtype="float32").reshape(3, 2), d) for d in kvref.devices(2)]
    host = np.zeros((3, 2), "float32")
    store.pushpull("w", [table[:, 0] for table in tables], out=[*(table[:, 1] for table in tables), host[::-1, 0]])
    assert [kvref.to_numpy(table).tolist() for table in tables] == [[[0, 0], [2, 4], [4, 8]]] * 2
    assert host.tolist() == [[8, 0], [4, 0], [0, 0]]


def test_sixteen_bit_sums_are_rounded_once(store):
    store.init("h", np.zeros(1, "float16"))
    store.push("h", [kvref.array([x], d, "float16") for x, d in zip([2048, 1, 1], kvref.devices(3), strict=True)])
    assert read(store, "h", (1,), "float16") == [2050]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_mean_does_not_overflow_on_the_way(store, dtype):
    largest = np.full(1, np.finfo(dtype).max)
    store.init("m", largest)
    store.push("m", [kvref.array(largest, d) for d in kvref.devices(4)], average=True)
    assert read(store, "m", (1,), dtype) == largest.tolist()


def test_repeated_rows_add_up_and_mix_with_dense_values(store):
    first, second = kvref.devices(2)
    rows = kvref.RowSparse([2, 0, 2], kvref.array([1, 10, 100], first), (3,))
    store.push("w", [rows, kvref.RowSparse([], kvref.array([], second), (3,))])
    assert read(store, "w") == [10, 0, 101]
    store.push("w", [rows, kvref.array([1000] * 3, second)])
    assert read(store, "w") == [1010, 1000, 1101]


def test_each_row_sparse_output_may_have_its_own_rows(store):
    store.push("w", shares(1))
    outs = [kvref.RowSparse([], kvref.array([], device), (3,)) for device in kvref.devices(2)]
    store.row_sparse_pull("w", out=outs, row_ids=[kvref.array([[2, 0], [2, 2]]), []])
    assert [(out.indices.tolist(), kvref.to_numpy(out.data).tolist()) for out in outs] == [([0, 2], [1, 3]), ([], [])]
    store.pull("w", out=outs[1])
    assert not len(outs[1].indices)
    store.pull("w", out=outs[1], ignore_sparse=False)
    assert (outs[1].device, kvref.to_numpy(outs[1]).tolist()) == (kvref.devices(2)[1], [1, 2, 3])


def test_scratch_memory_stays_under_the_limit_and_the_sum_is_the_same(backend):
    values = [kvref.array(np.arange(100) * 2**i, d, "float16") for i, d in enumerate(kvref.devices(3))]
    with kvref.create("device", settings={"workspace_limit_mb": 64 / 2**20}) as store:
        store.init(0, values[0])
        store.push(0, values)
        assert read(store, 0, (100,), "float16") == [7 * i for i in range(100)]
        assert (store._workspace.peak_bytes, store._workspace.used_bytes) == (64, 0)
        with store._workspace.reserve(64), pytest.raises(WorkspaceError, match="workspace_limit_mb"):
            store.push(0, values[:2])
        assert read(store, 0, (100,), "float16")[1] == 7


ONES, INTS, NO_ROWS = np.ones(3, "float32"), np.ones(3, "int32"), kvref.RowSparse([], [], (3,))
MISTAKES = {
    "has not been initialised": lambda kv: kv.push(["w", "x"], [ONES, ONES]),
    "Key 'x' has not": lambda kv: kv.optimizer_state("x"),
    "already initialised": lambda kv: kv.init(["new", "w"], [ONES, ONES]),
    "is initialised once": lambda kv: kv.broadcast("w", ONES, out=ONES.copy()),
    "given several": lambda kv: kv.init(["new", "new"], [ONES, ONES]),
    "not both": lambda kv: kv.init(3, ONES),
    "not 1.5": lambda kv: kv.init(1.5, ONES),
    "not True": lambda kv: kv.init(True, ONES),
    "32-bit": lambda kv: kv.init(2**31, ONES),
    "valid text": lambda kv: kv.init("\udc80", ONES),
    "does not store dtype complex": lambda kv: kv.init("new", np.ones(3, complex)),
    "2 keys need a list of 2": lambda kv: kv.push(["w", "w"], [ONES]),
    "not one ndarray": lambda kv: kv.push(["w"], ONES),
    "needs an array": lambda kv: kv.push("w", [1, 2, 3]),
    r"not \[\]": lambda kv: kv.push("w", []),
    "not masked_array": lambda kv: kv.push("w", np.ma.masked_all(3, "float32")),
    r"float32 of shape \(1,\)": lambda kv: kv.push("w", [ONES, ONES[:1]]),
    "given float64": lambda kv: kv.push("w", ONES.astype("float64")),
    r"shape \(4,\)": lambda kv: kv.pushpull("w", ONES, out=np.ones(4, "float32")),
    r"shape \(2,\)": lambda kv: kv.broadcast("new", ONES, out=np.ones(2, "float32")),
    "read-only": lambda kv: kv.pushpull("w", np.broadcast_to(ONES, 3)),
    "out is required": lambda kv: kv.pull("w"),
    "need floats": lambda kv: kv.push(["w", "n"], [ONES, INTS], average=True),
    "True or False": lambda kv: kv.push("w", ONES, average="no"),
    "priority must be a whole number, not True": lambda kv: kv.push("w", [ONES, ONES], True),
    "priority must be a whole number, not array": lambda kv: kv.pushpull("w", ONES.copy(), None, ONES.copy()),
    "priority must be a whole number, not False": lambda kv: kv.pull("w", NO_ROWS, False),
    r"priority must be a whole number, not \[0\]": lambda kv: kv.row_sparse_pull("w", NO_ROWS, [0]),
    "ignore_sparse must be": lambda kv: kv.pull("w", NO_ROWS, ignore_sparse="False"),
    "dump_optimizer must be": lambda kv: kv.save_optimizer_states("never-written", "no"),
    "row_ids is required": lambda kv: kv.row_sparse_pull("w", out=NO_ROWS),
    "Row id 3 is not": lambda kv: kv.row_sparse_pull("w", out=NO_ROWS, row_ids=[0, 3]),
    "Row id -1 is not": lambda kv: kv.push("w", kvref.RowSparse([-1], [1], (3,))),
    "Row id 0.5 is not": lambda kv: kv.row_sparse_pull("w", out=NO_ROWS, row_ids=[0.5]),
    "need data of shape": lambda kv: kv.push("w", kvref.RowSparse([0], [1, 2], (3,))),
    "has a dense one": lambda kv: kv.row_sparse_pull("w", out=ONES.copy(), row_ids=[0]),
    "optimizer.create": lambda kv: kv.set_optimizer("sgd"),
    "An updater is a function": lambda kv: kv.set_updater(None),
    "compression type '1bit'": lambda kv: kv.set_gradient_compression({"type": "1bit"}),
    "threshold must be above 0": lambda kv: kv.set_gradient_compression({"type": "2bit", "threshold": 0}),
    "'treshold'": lambda kv: kv.set_gradient_compression({"type": "2bit", "treshold": 1}),
    "no optimizer": lambda kv: kv.save_optimizer_states("never-written"),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(simulated, complaint):
    with kvref.create("device") as store:
        store.init(["w", "n"], [ONES * 5, INTS])
        with pytest.raises((ArgumentError, StateError), match=complaint):
            MISTAKES[complaint](store)
        assert read(store, "w") == [5, 5, 5]
        store.init("new", ONES)
        store.push("w", shares(2))
        assert read(store, "w") == total(2)


def test_compression_is_refused_where_it_would_be_ignored_or_wrong(simulated):
    with pytest.raises(ArgumentError, match="does not compress"):
        kvref.create("local").set_gradient_compression({"type": "2bit"})
    store = kvref.create("device")
    store.init(["w", "n"], [ONES, INTS])
    store.set_gradient_compression({"type": "2bit"})
    for key, value, average in ("n", INTS, False), ("w", NO_ROWS, False), ("w", ONES, True):
        with pytest.raises(ArgumentError, match="compress"):
            store.push(key, value, average=average)


def test_type_names_ignore_case_and_a_wrong_one_gets_the_nearest(simulated):
    assert kvref.create("Device").type == "device"
    with pytest.raises(ArgumentError, match="Did you mean 'dist_sync'"):
        kvref.create("dist-sync")
    with pytest.raises(ArgumentError, match="Unknown store type None"):
        kvref.create(None)


def test_a_closed_store_refuses_every_verb(store):
    store.close()
    for verb in (store.init, store.push, store.pull, store.pushpull):
        with pytest.raises(StateError, match="closed"):
            verb("w", ONES.copy())
    with pytest.raises(StateError, match="closed"):
        store.barrier()


def test_a_row_sparse_start_fills_its_rows(store):
    store.init("rows", kvref.RowSparse([2, 2], kvref.array([1, 4]), (3,)))
    assert read(store, "rows") == [0, 0, 5]


def test_a_new_threshold_keeps_what_compression_held_back(backend):
    store = kvref.create("device")
    store.init("w", ONES)
    for threshold, due in (2, [0, 2, 2]), (1, [1, 1, 1]):
        store.set_gradient_compression({"type": "2bit", "threshold": threshold})
        store.push("w", kvref.array([0.5, 2.5, 4] if threshold == 2 else [0.5, 0.5, -1]))
        assert read(store, "w") == due


def test_an_updaters_exception_reaches_the_caller(store):
    store.set_updater(lambda key, summed, stored: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        store.push("w", shares(2))
