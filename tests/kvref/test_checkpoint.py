import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import kvref
from kvref.checkpoint import files
from kvref.errors import ArgumentError, CheckpointError

DATA = Path(__file__).with_name("data")
TRAINER_FILE, STORE_FILE = DATA / "trainer-format-1.safetensors", DATA / "store-format-1.safetensors"


class Run:
    """A small job whose sums over devices are exact, so that it takes the same path on any number of them."""

    def __init__(self, count=2, on_store=False, name="adam", dtype="float16", **options):
        devices = kvref.devices(count)
        self.params = [
            kvref.Parameter("layer/weight", kvref.array([[1, 2], [3, 4]], dtype=dtype), devices),
            kvref.Parameter("scale", np.float64(1), devices),
            kvref.Parameter("seen", np.arange(3), devices, grad_req="null"),
        ]
        schedule = kvref.lr_scheduler.FactorScheduler(2, 0.5)
        options = {"learning_rate": 0.25, "lr_scheduler": schedule, "multi_precision": True} | options
        self.trainer = kvref.Trainer(self.params, name, options, update_on_kvstore=on_store)

    def train(self, until):
        while (step := self.trainer.num_update) < until:
            for param in self.params[: 1 if step == 1 else 2]:  # "scale" sits the second step out.
                for device in param.devices:
                    param.set_grad(np.full(param.shape, (3 - 2 * step) / len(param.devices)), device)
            self.trainer.step(1, ignore_stale_grad=True)
        return self

    def everything(self):
        found = [self.trainer.num_update, self.trainer.optimizer]
        for param in self.params:
            for device in (param.devices[0], param.devices[-1]):
                state = self.trainer.optimizer_state(param, device)
                moments = {name: value.tolist() for name, value in state.arrays.items()}
                found.append((kvref.to_numpy(param.data(device)).tolist(), state.step, moments))
        return found


@pytest.fixture
def path(tmp_path, no_kvref_variables):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("saver", "loader"), [((1, False), (4, True)), ((4, True), (2, False))])
def test_a_resumed_run_matches_the_unbroken_one_bit_for_bit(backend, path, dtype, saver, loader):
    unbroken = Run(*saver, dtype=dtype).train(3)
    unbroken.trainer.save_checkpoint(path, extra={"note": "é\udc80", "epoch": [1]})
    resumed = Run(*loader, dtype=dtype, learning_rate=9).train(1)
    resumed.params[0].set_grad(np.ones((2, 2)), resumed.params[0].devices[0])
    assert resumed.trainer.load_checkpoint(path) == {"note": "é\udc80", "epoch": [1]}
    assert resumed.everything() == unbroken.everything()
    assert resumed.train(6).everything() == unbroken.train(6).everything()


@pytest.mark.parametrize("on_store", [True, False])
@pytest.mark.parametrize("weights_first", [True, False])
def test_states_load_beside_weights_that_were_kept_elsewhere(simulated, path, on_store, weights_first):
    unbroken, resumed = Run().train(3), Run(on_store=on_store)
    unbroken.trainer.save_states(path)
    with pytest.raises(CheckpointError, match="load_states"):
        resumed.trainer.load_checkpoint(path)

    def set_weights():
        for param, source in zip(resumed.params, unbroken.params, strict=True):
            param.set_data(source.list_data()[0])

    if weights_first:
        set_weights()
    resumed.trainer.load_states(path)
    if not weights_first:
        assert kvref.to_numpy(resumed.params[0].list_data()[0]).tolist() == [[1, 2], [3, 4]]
        set_weights()
    assert resumed.train(6).everything() == unbroken.train(6).everything()


def test_the_stored_trainer_checkpoint_of_format_1_loads(simulated):
    """It was saved after three steps of this job, whose every number is exact."""
    due, loaded = Run(name="sgd", momentum=0.5, learning_rate=2**-12).train(3), Run(4, True, "sgd")
    assert loaded.trainer.load_checkpoint(TRAINER_FILE) == {"epoch": 7}
    assert loaded.everything() == due.everything()
    assert loaded.train(5).everything() == due.train(5).everything()


def test_the_stored_states_of_format_1_load_and_can_be_saved_again(backend, path):
    """They were saved after one push of [2, 4] to key 3, under SGD with rate 1 and momentum 0.5."""
    for name, source in ("local", STORE_FILE), ("device", path):
        value = kvref.array([0, 0])
        with kvref.create(name) as store:
            store.init([3, -1], [value, value])
            store.load_optimizer_states(source)
            store.save_optimizer_states(path, dump_optimizer=True)
            store.pushpull(3, value)
            assert kvref.to_numpy(value).tolist() == [-1, -2]
            assert (store.optimizer_state(3).step, store.optimizer_state(-1)) == (2, None)


def test_a_store_needs_a_fitting_optimizer_for_states_saved_without_one(simulated, path):
    store = kvref.create()
    store.init(0, np.zeros(1))
    store.set_optimizer(kvref.optimizer.Adam())
    store.push(0, np.ones(1))
    store.save_optimizer_states(path)
    other = kvref.create()
    other.init(0, np.zeros(1))
    with pytest.raises(CheckpointError, match="set_optimizer must come first"):
        other.load_optimizer_states(path)
    other.set_optimizer(kvref.optimizer.AdaGrad())
    with pytest.raises(CheckpointError, match="the optimizer needs"):
        other.load_optimizer_states(path)


def rewritten(path, change):
    """Write the stored checkpoint again, with a changed header and a checksum that is right for it."""
    text, tensors, _ = files.read(TRAINER_FILE)
    header = json.loads(text)
    change(header)
    files.write(path, json.dumps(header), tensors)


def foreign(path, metadata):
    safetensors.numpy.save_file({"w": np.ones(1)}, path, metadata)


UNFIT = {
    "no such file": lambda path: None,
    "not a readable safetensors file": lambda path: path.write_bytes(TRAINER_FILE.read_bytes()[:-1]),
    "damaged": lambda path: path.write_bytes(TRAINER_FILE.read_bytes()[:-1] + b"\xff"),
    "not written by kvref": lambda path: foreign(path, None),
    "it has format '2'": lambda path: foreign(path, {"kvref_format": "2"}),
    "not JSON": lambda path: files.write(path, "{", {}),
    "keys differ": lambda path: path.write_bytes(STORE_FILE.read_bytes()),
    "state of Adam, not of SGD": lambda path: Run().trainer.save_checkpoint(path),
    r"is float32 \(2, 2\) there": lambda path: Run(name="sgd", dtype="float32").trainer.save_checkpoint(path),
    "Unknown optimizer 'system'": lambda path: rewritten(path, lambda h: h["optimizer"].update(name="system")),
    "not written by a Trainer": lambda path: rewritten(path, lambda h: h.update(num_update=None)),
}


@pytest.mark.parametrize("complaint", UNFIT)
def test_a_file_that_does_not_fit_is_named_and_changes_nothing(simulated, path, complaint):
    run = Run(name="sgd").train(1)
    before = run.everything()
    UNFIT[complaint](path)
    with pytest.raises(CheckpointError, match=f"run.safetensors.*{complaint}"):
        run.trainer.load_checkpoint(path)
    assert run.everything() == before


def test_a_damaged_file_is_refused_or_loads_unharmed(simulated, path):
    run, whole, dice = Run(name="sgd"), TRAINER_FILE.read_bytes(), random.Random(0)
    run.trainer.load_checkpoint(TRAINER_FILE)
    due, refused = run.everything(), 0
    for _ in range(600):
        place = dice.randrange(len(whole))
        path.write_bytes(whole[:place] + dice.randbytes(dice.randrange(3)) + whole[place + dice.randrange(3) :])
        try:
            run.trainer.load_checkpoint(path)
        except CheckpointError:
            refused += 1
        assert run.everything() == due
    assert refused > 500


def places(value, route=()):
    """Give the route to every part of a JSON value."""
    for step in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*route, step)
        yield from places(value[step], (*route, step))


def test_no_value_in_a_header_makes_the_reader_or_the_next_step_crash(simulated, monkeypatch):
    text, tensors, checksum = files.read(TRAINER_FILE)
    routes, refused = list(places(json.loads(text))), 0
    for *route, last in routes:
        for odd in (None, True, -1, 10**30, 0.5, float("nan"), "\udc80", [], [[]], {}):
            header = part = json.loads(text)
            for step in route:
                part = part[step]
            part[last] = odd
            monkeypatch.setattr(files, "read", lambda path, header=header: (json.dumps(header), tensors, checksum))
            run = Run(1, name="sgd")
            try:
                run.trainer.load_checkpoint("any")
            except CheckpointError:
                refused += 1
            else:
                run.train(run.trainer.num_update + 1)
    assert refused > 7 * len(routes)


def test_a_save_that_fails_keeps_the_old_file_and_leaves_no_other(simulated, path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    trainer = Run().trainer
    with pytest.raises(ArgumentError, match="JSON"):
        trainer.save_checkpoint(path, extra={1, 2})
    with pytest.raises(ArgumentError, match="limit"):
        trainer.save_checkpoint(path, extra="x" * files.HEADER_MAX_BYTES)
    with pytest.raises(CheckpointError, match="not a regular file"):
        trainer.save_checkpoint(path.parent)
    with pytest.raises(CheckpointError, match="No such file"):
        trainer.save_checkpoint(path.parent / "absent" / "run")
    with pytest.raises(ArgumentError, match="path of a file"):
        trainer.save_checkpoint(None)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(CheckpointError, match="No space"):
        trainer.save_checkpoint(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(simulated, path):
    path.write_bytes(TRAINER_FILE.read_bytes())
    code = (
        "import os, sys, kvref\n"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), 9)\n"
        "kvref.Trainer([kvref.Parameter('w', [1])], 'sgd').save_checkpoint(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, path], timeout=120).returncode == -signal.SIGKILL
    assert path.read_bytes() == TRAINER_FILE.read_bytes()


def test_a_save_follows_a_link_and_keeps_the_files_mode(simulated, path):
    path.touch()
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    Run().trainer.save_checkpoint(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert safetensors.numpy.load_file(path)["weight/layer/weight"].tolist() == [[1, 2], [3, 4]]


def test_loading_under_compression_warns_that_residuals_restart(simulated, path):
    weight = kvref.Parameter("w", [0])
    trainer = kvref.Trainer([weight], "sgd", {"learning_rate": 1}, compression_params={"type": "2bit"})
    trainer.save_checkpoint(path)
    for _ in range(2):
        weight.set_grad([0.25])
        trainer.step(1)
        assert float(weight.data()[0]) == 0
        with pytest.warns(UserWarning, match="residuals"):
            trainer.load_checkpoint(path)
