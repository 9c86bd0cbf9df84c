"""A setting that a worker gives in code reaches the servers and the scheduler, or is refused aloud."""

import multiprocessing
import os
import secrets
import signal
import time
import warnings

import numpy as np
import pytest

import kvref
import kvref.cluster
from kvref import errors
from kvref.cluster import membership, sockets

SHORT_S = 1
PATIENT = {"liveness_timeout_s": 100}


def pause(*processes):
    """Freeze the processes for longer than the short deadline."""
    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
    time.sleep(2 * SHORT_S)
    for process in processes:
        os.kill(process.pid, signal.SIGCONT)


def impatient_server(rank):
    os.environ["KVREF_LIVENESS_TIMEOUT_S"] = str(SHORT_S)
    kvref.cluster.serve()


def after_init():
    kvref.init()
    return kvref.create("dist_sync", settings={"LIVENESS_TIMEOUT_S": 100})


def after_a_closed_store():
    kvref.create("dist_sync").close()
    return kvref.create("dist_sync", settings=kvref.Settings(**PATIENT))


def by_a_variable_of_the_script():
    os.environ["KVREF_LIVENESS_TIMEOUT_S"] = "100"
    return kvref.create("dist_sync")


def by_init():
    kvref.init(settings=PATIENT)
    return kvref.create("dist_sync")


WAYS = {
    "create": lambda: kvref.create("dist_sync", settings=PATIENT),
    "the default, named": lambda: kvref.create("dist_sync", settings={"liveness_timeout_s": 10}),
    "trainer": lambda: kvref.Trainer([kvref.Parameter("w", [0])], "sgd", None, "dist_sync", settings=PATIENT).kvstore,
    "init": by_init,
    "after init": after_init,
    "after a closed store": after_a_closed_store,
    "variable": by_a_variable_of_the_script,
}


def test_servers_keep_the_liveness_deadline_of_a_paused_worker_however_it_was_given(job):
    made, paused = multiprocessing.Barrier(len(WAYS) + 1), multiprocessing.Event()

    def work(rank):
        with [*WAYS.values()][rank]() as store:
            made.wait(100)
            paused.wait(100)
            store.init("x", np.zeros(1, "float32"))
            return store.settings.liveness_timeout_s

    jobs = [job(workers=1, servers=1 + way % 2, serve=impatient_server) for way in range(len(WAYS))]
    workers = [one.worker(0, lambda _, way=way: work(way)) for way, one in enumerate(jobs)]
    made.wait(100)
    pause(*workers)
    paused.set()
    outcomes = {way: worker.outcome() for way, worker in zip(WAYS, workers, strict=True)}
    assert outcomes == dict.fromkeys(WAYS, 100) | {"the default, named": 10}


@pytest.mark.parametrize("options", [{}, {"hosted": True}, {"secret": secrets.token_hex(32), "transport": "tcp"}])
def test_a_frozen_worker_is_lost_after_its_own_short_deadline(job, options):
    def work(rank):
        store = kvref.create("dist_sync", settings={"liveness_timeout_s": 3 if rank else 1000})
        if rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        store.barrier()

    outcome = job(liveness_timeout_s=1000, **options).start(work)[0].outcome()
    assert isinstance(outcome, errors.PeerLostError), outcome
    assert str(outcome).startswith("Worker 1 is lost") and "for 3 s (liveness_timeout_s)" in str(outcome)


def test_a_worker_that_chooses_no_deadline_leaves_the_server_its_own(job):
    def work(rank):
        store = kvref.create("dist_sync", settings=None if rank else PATIENT)
        if rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        store.barrier()

    assert f"cut off for {SHORT_S} s" in str(job(serve=impatient_server).start(work)[0].outcome())


@pytest.mark.parametrize(
    ("name", "first", "second"), [("liveness_timeout_s", 100, 10), ("transport", "auto", "tcp")], ids=str
)
def test_a_change_to_the_connections_of_an_open_store_is_refused_with_a_warning(job, name, first, second):
    def work(rank):
        warnings.simplefilter("error")
        with kvref.create("dist_sync", settings={name: first}) as old:
            kvref.create("dist_sync").close()
            kvref.create("dist_sync", settings={name: first}).close()
            with pytest.warns(UserWarning, match=f"{name}={second!r} is refused, and {first!r} stays") as caught:
                new = kvref.create("dist_sync", settings={name: second})
            old.barrier()
            return getattr(new.settings, name), caught[0].filename

    assert job().run(work) == [(first, __file__)] * 2


def test_a_later_transport_is_honoured_and_keeps_the_earlier_deadline(job):
    def work(rank):
        kvref.init(settings=PATIENT)
        with kvref.create("dist_sync", settings={"transport": "tcp"}) as store:
            return membership.current().link.slots, store.settings.liveness_timeout_s

    assert job().run(work) == [([None], 100)] * 2


def test_a_server_refuses_more_deadlines_than_it_has_ports_for(job):
    def work(rank):
        for extra in range(1, sockets.LIVENESS_DEADLINES_MAX):
            kvref.init(settings={"liveness_timeout_s": 100 + extra})
        with pytest.raises(errors.ClusterError, match="liveness_timeout_s=1000 cannot be honoured"):
            kvref.init(settings={"liveness_timeout_s": 1000})
        with kvref.create("dist_sync", settings={"liveness_timeout_s": 101}) as store:
            return store.settings.liveness_timeout_s

    assert job(workers=1).run(work) == [101]


def test_a_server_waits_for_a_worker_that_has_left_as_long_as_that_one_chose(job):
    def work(rank):
        kvref.create("dist_sync", settings={"progress_timeout_s": 100}).close()
        kvref.shutdown()
        time.sleep(4)
        with kvref.create("dist_sync") as store:
            return store.num_workers

    assert job(workers=1, progress_timeout_s=3).run(work) == [1]


def dmlc(port, role, **more):
    place = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": port}
    return place | {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "DMLC_ROLE": role} | more


def test_the_scheduler_waits_for_a_paused_worker_and_a_late_one_as_long_as_the_first_chose(fork, port):
    def work():
        with kvref.create("dist_sync", settings=PATIENT | {"progress_timeout_s": 100}) as store:
            return store.num_workers

    early = fork(work, dmlc(port, "worker"))
    helpers = [
        fork(
            kvref.cluster.serve, dmlc(port, "scheduler", KVREF_PROGRESS_TIMEOUT_S=3, KVREF_LIVENESS_TIMEOUT_S=SHORT_S)
        ),
        fork(kvref.cluster.serve, dmlc(port, "server", KVREF_PROGRESS_TIMEOUT_S=2, KVREF_LIVENESS_TIMEOUT_S=2)),
    ]
    time.sleep(3)
    pause(early)
    late = fork(work, dmlc(port, "worker"))
    assert [process.outcome() for process in (early, late, *helpers)] == [2, 2, None, None]


def test_the_scheduler_gives_up_when_a_worker_has_chosen_to_and_says_who_came(fork, port):
    scheduler = fork(kvref.cluster.serve, dmlc(port, "scheduler"))
    worker = fork(lambda: kvref.init(settings={"progress_timeout_s": 0.5}), dmlc(port, "worker"))
    for outcome in worker.outcome(), scheduler.outcome():
        assert isinstance(outcome, errors.ClusterTimeoutError), outcome
        assert "in 0.5 s (progress_timeout_s): 1 of 2 workers came" in str(outcome)
