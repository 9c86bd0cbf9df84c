"""Real processes that are killed, frozen or slow."""

import itertools
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import kvref
import kvref.cluster
from kvref import errors
from kvref.cluster import link, membership, wire
from kvref.cluster.client import Client
from kvref.cluster.hosted import HostedStore
from kvref.cluster.link import Link
from kvref.cluster.server import Server
from kvref.cluster.service import Service

LIVENESS_S = 3


def strike_at(owner, method, position, due, number):
    """Make this process signal itself on its `due`th request, before it has sent it or acted on it."""
    original, counter = getattr(owner, method), itertools.count()

    def patched(self, *arguments):
        if isinstance(arguments[position], wire.Request) and next(counter) == due:
            os.kill(os.getpid(), number)
        return original(self, *arguments)

    setattr(owner, method, patched)


def every_verb():
    value = np.ones(1_200_000, "float32")
    store = kvref.create("dist_sync")
    store.init("w", value)
    store.set_optimizer(kvref.optimizer.create("sgd"))
    store.push("w", value)
    store.pull("w", out=value)
    store.pushpull("w", value)
    store.barrier()
    return "finished"


def survivors(job, role, rank, due, number, **settings):
    def serve(own):
        if (role, rank) == ("Server", own):
            strike_at(Server, "receive", 0, due, number)
        kvref.cluster.serve()

    def work(own):
        if (role, rank) == ("Worker", own):
            strike_at(Link, "send", 1, due, number)
        return every_verb()

    running = job(workers=3, servers=2, serve=serve, **settings)
    workers = running.start(work)
    victim = (workers if role == "Worker" else running.servers)[rank]
    outcomes = [worker.outcome() for worker in workers if worker is not victim]
    for outcome in outcomes:
        assert isinstance(outcome, errors.PeerLostError), outcome
        assert str(outcome).startswith(f"{role} {rank} "), outcome
        assert "may have taken effect" in str(outcome) or "does not answer" in str(outcome)
    return running, victim


@pytest.mark.parametrize("due", range(17))
def test_every_survivor_names_a_worker_killed_at_any_request(job, due):
    transport = ["auto", "tcp"][due % 2]
    running, victim = survivors(job, "Worker", due % 3, due, signal.SIGKILL, transport=transport)
    assert victim.status() == -signal.SIGKILL
    assert [server.status() for server in running.servers] == [0, 0]


@pytest.mark.parametrize("due", range(0, 24, 2))
def test_every_survivor_names_a_server_killed_at_any_request(job, due):
    _, victim = survivors(job, "Server", due // 2 % 2, due, signal.SIGKILL)
    assert victim.status() == -signal.SIGKILL


@pytest.mark.parametrize(("role", "rank", "due"), [("Worker", 0, 3), ("Worker", 2, 12), ("Server", 1, 14)])
def test_every_survivor_names_a_frozen_peer(job, role, rank, due):
    _, victim = survivors(job, role, rank, due, signal.SIGSTOP, liveness_timeout_s=LIVENESS_S)
    assert os.WIFSTOPPED(os.waitpid(victim.pid, os.WUNTRACED)[1])


def test_a_slow_peer_is_not_a_dead_one(job):
    def work(rank):
        with kvref.create("dist_sync") as store:
            time.sleep(2 * LIVENESS_S * rank)
            store.barrier()
        return "finished"

    assert job(liveness_timeout_s=LIVENESS_S).run(work) == ["finished"] * 2


def test_the_progress_deadline_names_who_is_awaited_and_tells_it(job):
    gave_up = multiprocessing.Event()

    def work(rank):
        store = kvref.create("dist_sync")
        store.init("w", np.zeros(1, "float32"))
        store.barrier()
        object.__setattr__(store.settings, "progress_timeout_s", 100 if rank else 3)  # joining may be slow too
        if rank:
            gave_up.wait(100)
        with pytest.raises(errors.ClusterTimeoutError) as caught:
            store.pushpull("w", np.zeros(1, "float32"))
        store.close()
        gave_up.set()
        return str(caught.value)

    for text in job().run(work):
        assert "3 s (progress_timeout_s): worker 0 waits for worker 1 to push key 'w'" in text


def test_an_interrupted_call_fails_the_store_on_the_other_workers_too(job):
    def interrupt(*_):
        raise KeyboardInterrupt

    def work(rank):
        store, later = kvref.create("dist_sync"), kvref.create("dist_sync")
        if rank == 0:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Client, "probe", interrupt)  # it is called once the wait has lasted a little
                store.barrier()
        later.barrier()
        store.barrier()

    for outcome in job().run(work):
        assert "Worker 0 was interrupted by KeyboardInterrupt" in str(outcome)


def test_a_busy_server_is_probed_ever_more_rarely(job):
    """Unread probes would fill its queue, and heartbeats would wait behind them."""

    def serve(rank):
        HostedStore.set_optimizer = lambda *_: time.sleep(1.5)
        kvref.cluster.serve()

    def work(rank):
        probes, probe, link._FIRST_PROBE_S, link._LAST_PROBE_S = [], Client.probe, 0.001, 0.001
        with kvref.create("dist_sync") as store:
            Client.probe = lambda client: (probes.append(client), probe(client))
            store.set_optimizer(kvref.optimizer.create("sgd"))
            return len(probes)

    assert 0 < job(workers=1, serve=serve).run(work)[0] < 20


def test_a_worker_that_exits_early_is_named(job):
    def work(rank):
        kvref.init() if rank else kvref.create("dist_sync")

    first, _ = job().run(work)
    assert isinstance(first, errors.PeerLostError) and "Worker 1 has exited" in str(first)


def test_a_server_that_never_comes_is_named(fork, tmp_path):
    variables = {"KVREF_RENDEZVOUS": tmp_path, "KVREF_NUM_WORKERS": 1, "KVREF_RANK": 0}
    outcome = fork(kvref.init, variables | {"KVREF_PROGRESS_TIMEOUT_S": 0.05}).outcome()
    assert isinstance(outcome, errors.ClusterTimeoutError) and "server 0 has not come" in str(outcome)


def train(rank, path, update_on_kvstore):
    weight = kvref.Parameter("w", np.zeros(1000, "float32"), kvref.devices(2))
    schedule = kvref.lr_scheduler.FactorScheduler(step=2, factor=0.5)
    options = {"learning_rate": 0.1, "lr_scheduler": schedule}
    with kvref.Trainer([weight], "adam", options, "dist_sync", update_on_kvstore=update_on_kvstore) as trainer:
        first = trainer.load_checkpoint(path) if path.exists() else 0
        for step in range(first, 6):
            for place, device in enumerate(weight.devices):
                target = np.random.default_rng([step, rank, place]).standard_normal(1000, "float32")
                weight.set_grad(weight.data(device) - kvref.array(target, device), device=device)
            trainer.step(4)
            if rank == 0:
                trainer.save_checkpoint(path, extra=step + 1)
        return first, kvref.to_numpy(weight.data(weight.devices[0])).tobytes()


@pytest.mark.parametrize("update_on_kvstore", [True, False])
def test_a_job_killed_during_a_checkpoint_resumes_bit_for_bit(job, tmp_path, update_on_kvstore):
    def die_halfway_through_the_fourth(rank):
        save, counter = safetensors.numpy.save_file, itertools.count(1)

        def patched(tensors, draft, metadata):
            save(tensors, draft, metadata)
            if next(counter) == 4:
                os.truncate(draft, Path(draft).stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        safetensors.numpy.save_file = patched
        return train(rank, tmp_path / "broken", update_on_kvstore)

    shape = {"servers": 2, "big_array_bound": 100}
    ((_, due), _) = job(**shape).run(lambda rank: train(rank, tmp_path / "whole", update_on_kvstore))
    victim, survivor = job(**shape).start(die_halfway_through_the_fourth)
    assert victim.status() == -signal.SIGKILL
    assert "Worker 0 is lost" in str(survivor.outcome())
    assert job(**shape).run(lambda rank: train(rank, tmp_path / "broken", update_on_kvstore)) == [(3, due)] * 2


def test_a_worker_that_finds_a_server_dead_as_it_joins_is_not_blamed_for_it(job):
    waiting = multiprocessing.Event()

    def serve(rank):
        def greet(service, peer, identity, hello, header):
            if (rank, hello.rank) == (1, 1):
                os._exit(0)
            original(service, peer, identity, hello, header)

        original, Service._greet = Service._greet, greet
        kvref.cluster.serve()

    def work(rank):
        if rank:
            waiting.wait(100)
            return kvref.init()
        kvref.init()
        own = membership.current().link
        own._polled.remove(own._monitors[1])  # so it hears from server 0 first
        waiting.set()
        return kvref.create("dist_sync")

    workers = job(servers=2, serve=serve, liveness_timeout_s=LIVENESS_S).start(work)
    assert [str(worker.outcome())[:9] for worker in workers] == ["Server 1 "] * 2
