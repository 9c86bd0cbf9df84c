"""kvref gives what MXNet 1.9.1 gave, apart from that release's defects. Run as a script, this file is a worker."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvref
from kvref.errors import ArgumentError, StateError


def record(name):
    return json.loads((Path(__file__).parent / "data" / "mxnet-1.9.1" / f"{name}.json").read_text())


OPTIMIZERS, SCHEDULES, ROWS = record("optimizers"), record("lr_schedulers"), record("row_sparse")
COMPRESSION, TABLE = record("compression_2bit"), record("update_on_kvstore")
# With weight decay, MXNet's NAG decays the momentum by the weight that it has just moved.
WRONG_NAG = ("nag-2", "nag-3", "nag-4")


def schedule_of(spec):
    return spec and getattr(kvref.lr_scheduler, spec["class"])(**spec["kwargs"])


def trajectory(case, on_store):
    weight = kvref.Parameter("w", np.array(case["weight"], case["dtype"]))
    options = case["kwargs"] | {"lr_scheduler": schedule_of(case["lr_scheduler"])}
    weights = []
    with kvref.Trainer([weight], case["optimizer"], options, update_on_kvstore=on_store) as trainer:
        for grad in case["grads"]:
            weight.set_grad(np.array(grad, case["dtype"]))
            trainer.step(1)
            weights.append(kvref.to_numpy(weight.data()))
        assert trainer.num_update == trainer.optimizer_state(weight).step == case["num_update"]
    return np.array(weights, "float64")


@pytest.mark.parametrize("case", [c for c in OPTIMIZERS["cases"] if c["id"] not in WRONG_NAG], ids=lambda c: c["id"])
def test_optimizers_follow_the_recorded_weights(backend, case):
    for on_store in (True, False):
        seen = trajectory(case, on_store)
        np.testing.assert_allclose(seen, case["weights"], **OPTIMIZERS["tolerance"][case["dtype"]])


@pytest.mark.parametrize("case", [c for c in OPTIMIZERS["cases"] if c["id"] in WRONG_NAG], ids=lambda c: c["id"])
def test_nag_with_weight_decay_follows_nesterov_and_not_the_record(simulated, case):
    options, tolerance = case["kwargs"], OPTIMIZERS["tolerance"][case["dtype"]]
    mu, limit = options["momentum"], options.get("clip_gradient", np.inf)
    weight, velocity, due = np.array(case["weight"]), 0, []
    for grad in np.array(case["grads"]) * options.get("rescale_grad", 1):
        descent = options["learning_rate"] * (np.clip(grad, -limit, limit) + options["wd"] * weight)
        weight, velocity = weight + mu**2 * velocity - (1 + mu) * descent, mu * velocity - descent
        due.append(weight)
    np.testing.assert_allclose(trajectory(case, False), due, **tolerance)
    assert not np.allclose(case["weights"], due, **tolerance)


@pytest.mark.parametrize("case", SCHEDULES["cases"], ids=lambda case: case["class"])
def test_schedules_give_the_recorded_rates_bit_for_bit_in_any_order(case):
    # MXNet's schedules keep state, so only a call that goes further than all before it, within range, is pure.
    last = case["kwargs"].get("max_update", np.inf)
    calls = case["num_update"]
    rising = calls == list(range(len(calls)))
    pure = [i for i, n in enumerate(calls) if rising or (n == max(calls[: i + 1]) and n <= last)]
    schedule = schedule_of(case)
    assert len(pure) >= 2
    for i in [*reversed(pure), *pure]:
        assert schedule(calls[i]) == case["lr"][i]


def start(case):
    store = kvref.create(case["kvstore"])
    store.init(0, np.array(case["init"], "float32"))
    if case["optimizer"]:
        store.set_optimizer(kvref.optimizer.create(case["optimizer"], **case["kwargs"]))
    return store, kvref.devices(case["devices"]), np.zeros_like(case["init"], "float32")


@pytest.mark.parametrize("case", ROWS["cases"], ids=lambda c: f"{c['kvstore']}-{c['devices']}-{c['optimizer']}")
def test_row_sparse_pushes_and_pulls_give_the_recorded_rows(backend, case):
    store, devices, whole = start(case)
    pulled = kvref.RowSparse([], kvref.array([], devices[-1]), case["shape"])
    for one in case["rounds"]:
        pushes = zip(one["push"], devices, strict=True)
        store.push(0, [kvref.RowSparse(p["indices"], kvref.array(p["data"], d), case["shape"]) for p, d in pushes])
        store.row_sparse_pull(0, out=pulled, row_ids=np.array(one["row_ids"]))
        store.pull(0, out=whole)
        assert pulled.indices.tolist() == one["pulled"]["indices"]
        np.testing.assert_allclose(kvref.to_numpy(pulled.data), one["pulled"]["data"], **ROWS["tolerance"])
        np.testing.assert_allclose(whole, one["stored"], **ROWS["tolerance"])


def check_compression(case):
    store, devices, pulled = start(case)
    with store:
        store.set_gradient_compression({"type": "2bit", "threshold": case["threshold"]})
        for pushes, due in zip(case["pushes"], case["pulls"], strict=True):
            store.push(0, [kvref.array(x, device) for x, device in zip(pushes[store.rank], devices, strict=True)])
            store.pull(0, out=pulled)
            np.testing.assert_allclose(pulled, due, **COMPRESSION["tolerance"])


@pytest.mark.parametrize("case", [case for case in COMPRESSION["cases"] if case["workers"] == 1])
def test_compression_gives_the_recorded_values(backend, case):
    check_compression(case)


def table_rows(*, distributed):
    rows = [dict(zip(TABLE["columns"], row, strict=True)) for row in TABLE["cases"]]
    # "teststore" is MXNet's example of a user's own store, and kvref takes none.
    rows = [row for row in rows if row["kvstore"] != "teststore"]
    return [row for row in rows if str(row["kvstore"]).startswith("dist") == distributed]


def due_placement(row):
    if row["update_on_kvstore"] and (row["error"] == "AttributeError" or row["has_kvstore"] is False):
        # Where it would make no store, MXNet crashes on True or ignores it. kvref honours it, or refuses.
        return "refused" if row["kvstore"] is None else "store"
    if row["error"]:
        return "refused"
    return "no store" if not row["has_kvstore"] else "store" if row["resolved"] else "devices"


def seen_placement(row, monkeypatch):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", row["env"] or "")
    kinds = {"none": {}, "grad": {"grad_stype": "row_sparse"}, "weight": {"stype": "row_sparse"}}[row["sparse"]]
    weight = kvref.Parameter("w", np.zeros((row["param_size"], 1), "float32"), kvref.devices(row["devices"]), **kinds)
    store = kvref.create(row["kvstore"]) if row["given_as"] == "object" else row["kvstore"]
    try:
        with kvref.Trainer([weight], "sgd", kvstore=store, update_on_kvstore=row["update_on_kvstore"]) as trainer:
            trainer.allreduce_grads()
            return "no store" if trainer.kvstore is None else "devices"
    except ArgumentError:
        return "refused"
    except StateError:
        assert trainer.update_on_kvstore
        return "store"
    finally:
        if row["given_as"] == "object":
            store.close()


def check_table(rows, monkeypatch):
    assert len(rows) > 150
    assert [row for row in rows if seen_placement(row, monkeypatch) != due_placement(row)] == []


def test_update_on_kvstore_is_resolved_as_recorded(simulated, monkeypatch):
    check_table(table_rows(distributed=False), monkeypatch)


def test_the_distributed_records_hold_on_two_workers(simulated):
    command = [sys.executable, "-m", "kvref", "launch", "-n", "2", __file__]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (job.returncode, job.stdout.count("held")) == (0, 2), job.stderr


if __name__ == "__main__":
    for each in COMPRESSION["cases"]:
        if each["workers"] == 2:
            check_compression(each)
    check_table(table_rows(distributed=True), pytest.MonkeyPatch())
    print("held")
