"""Workers all act or all refuse. Run as a script, this file is one of two workers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvref
from kvref.errors import ArgumentError, CheckpointError, MismatchError, StaleGradientError


def test_workers_that_differ_all_refuse_and_can_then_go_on(simulated, tmp_path):
    command = [sys.executable, "-m", "kvref", "launch", "-n", "2", "-s", "2", __file__, tmp_path]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (job.returncode, job.stdout.count("done")) == (0, 2), job.stderr


def differ_in_steps(trainer, weight, rank):
    weight.set_grad([1, 1], weight.devices[0])
    if rank == 0:
        weight.set_grad([1, 1], weight.devices[1])
    with pytest.raises(StaleGradientError, match="'w' on 1 of 2 devices of rank 1"):
        trainer.step(1)
    weight.set_grad([1, 1], weight.devices[1])
    with pytest.raises(ArgumentError, match="agree on batch_size"):
        trainer.step(1 + rank)
    trainer.set_learning_rate(1 + rank)
    with pytest.raises(ArgumentError, match="agree on the learning rate"):
        trainer.step(1)
    trainer.set_learning_rate(2**-13)
    weight.lr_mult = 1 + rank
    with pytest.raises(ArgumentError, match="agree on lr_mult"):
        trainer.step(1)
    weight.lr_mult = 1
    trainer.step(4)


def differ_in_checkpoints(trainer, folder, rank):
    trainer.save_checkpoint(folder / str(rank), extra=rank)
    trainer.kvstore.barrier()
    with pytest.raises(CheckpointError, match="different checkpoints"):
        trainer.load_checkpoint(folder / str(rank))
    with pytest.raises(CheckpointError, match="no such file"):
        trainer.load_checkpoint(folder / ("absent" if rank else "0"))


def differ_in_calls(trainer, path, rank):
    others = {"load_checkpoint": lambda: trainer.load_checkpoint(path), "barrier": trainer.kvstore.barrier}
    others |= {} if trainer.update_on_kvstore else {"allreduce_grads": trainer.allreduce_grads}
    for verb, call in others.items():
        with pytest.raises(MismatchError, match=f"Worker 0 called step, and worker 1 called {verb}"):
            call() if rank else trainer.step(1)
    with pytest.raises(MismatchError, match="load_checkpoint, and worker 1 called load_states"):
        (trainer.load_states if rank else trainer.load_checkpoint)(path)


def resume_an_asynchronous_run(path):
    weight = kvref.Parameter("w", [0])
    options = {"learning_rate": 1, "lr_scheduler": kvref.lr_scheduler.FactorScheduler(1, 0.5)}
    with kvref.Trainer([weight], "sgd", options, "dist_async") as trainer:
        for _ in range(2):
            weight.set_grad([0])
            trainer.step(1)
        trainer.kvstore.barrier()
        if trainer.kvstore.rank == 0:
            trainer.save_checkpoint(path)
        trainer.kvstore.barrier()
    for kvstore, due in (None, -0.25), ("dist_sync", -0.5):
        with kvref.Trainer([weight], "sgd", options, kvstore) as trainer:
            trainer.load_checkpoint(path)
            weight.set_grad([1])
            trainer.step(1)
            assert (trainer.learning_rate, trainer.optimizer_state(weight).step) == (0.25, 5)
            assert kvref.to_numpy(weight.data()).tolist() == [due]


def work(folder, on_store):
    with kvref.create("dist_sync", settings={"big_array_bound": 2}) as store:
        weight = kvref.Parameter("w", np.full(2, 1 + store.rank, "float16"), kvref.devices(2))
        with pytest.raises(ArgumentError, match="agree on update_on_kvstore"):
            kvref.Trainer([weight], "sgd", kvstore=store, update_on_kvstore=store.rank == 0)
        trainer = kvref.Trainer([weight], "sgd", {"multi_precision": True}, store, update_on_kvstore=on_store)
        differ_in_steps(trainer, weight, store.rank)
        differ_in_checkpoints(trainer, folder, store.rank)
        differ_in_calls(trainer, folder / "0", store.rank)
        weight.set_data([5, 5])
        assert trainer.load_checkpoint(folder / "0") == 0
        for device in weight.devices:
            weight.set_grad([1, 1], device)
        trainer.step(4)
        assert trainer.optimizer_state(weight).arrays["master"].tolist() == [1 - 2**-12] * 2
        assert (trainer.num_update, kvref.to_numpy(weight.list_data()[1]).tolist()) == (2, [1, 1])


if __name__ == "__main__":
    for each in (True, False):
        work(Path(sys.argv[1]), each)
    resume_an_asynchronous_run(Path(sys.argv[1], "async"))
    print("done")
