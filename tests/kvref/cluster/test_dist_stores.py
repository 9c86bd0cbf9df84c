"""The dist stores between real processes, when nothing goes wrong but the caller."""

import contextlib
import os
import signal

import numpy as np
import pytest

import kvref
from kvref import errors
from kvref.cluster import membership
from kvref.cluster.link import Link

SIZES = [0, 1, 1000, 2**15, 2**18 + 1, 1_400_003]


def noise(*seed, size):
    return np.random.default_rng(seed).standard_normal(size, "float32")


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize(("workers", "servers"), [(1, 1), (3, 2)])
def test_sums_have_the_bits_of_adding_in_rank_order(job, transport, workers, servers):
    def work(rank):
        keys = list(range(len(SIZES)))[:: 1 if rank % 2 else -1]
        with kvref.create("dist_sync") as store:
            store.init(keys, [np.zeros(SIZES[key], "float32") for key in keys])
            for step in range(2):
                values = [noise(rank, step, key, size=SIZES[key]) for key in keys]
                store.pushpull(keys, values)
                for key, value in zip(keys, values, strict=True):
                    first, *others = (noise(who, step, key, size=SIZES[key]) for who in range(workers))
                    assert np.array_equal(value, sum(others, first))
        return [slots is not None for slots in membership.current().link.slots]

    shares = transport == "auto" and hasattr(os, "memfd_create")
    assert job(workers=workers, servers=servers, transport=transport).run(work) == [[shares] * servers] * workers


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_pushed_array_can_be_overwritten_at_once(job, transport):
    def work(rank):
        value = np.zeros(300_000, "float32")
        with kvref.create("dist_sync") as store:
            store.init(0, value)
            store.set_optimizer(kvref.optimizer.create("sgd", learning_rate=1))
            if rank:
                store.barrier()  # so that all of worker 0's pushes wait on the server
            for step in range(6):
                value[:] = 2**step
                store.push(0, value)
            if not rank:
                store.barrier()
            store.pull(0, out=value)
        return set(value.tolist())

    assert job(transport=transport).run(work) == [{-126}, {-126}]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_asynchronous_store_applies_each_push_once_and_never_tears_a_part(job, transport):
    def work(rank):
        grad, seen = np.full(2**18, 100**rank, "float32"), np.zeros(2**18, "float32")
        with kvref.create("dist_async") as store:
            store.init(0, seen)
            store.set_optimizer(kvref.optimizer.create("sgd", learning_rate=1))
            for _ in range(30):
                store.pushpull(0, grad, out=seen)
                assert seen.min() == seen.max()
            store.barrier()
            store.pull(0, out=seen)
        return seen[0]

    assert job(workers=3, transport=transport).run(work) == [-303030] * 3


def test_an_output_may_be_the_input_of_another_key(job):
    def work(rank):
        a, b = np.full(2**21, 1, "float32"), np.full(2**21, 10, "float32")
        with kvref.create("dist_sync", settings={"fuse_size_mb": 0.1}) as store:
            store.init(["a", "b"], [a, b])
            store.pushpull(["a", "b"], [a, b], out=[b, a])
        return a.min(), a.max(), b.min(), b.max()

    assert job().run(work) == [(20, 20, 2, 2)] * 2


def test_the_output_of_a_broadcast_may_be_the_value_of_another_key(job):
    def work(rank):
        a, b = np.full(2**21, 1, "float32"), np.full(2**21, 10, "float32")
        with kvref.create("dist_sync", settings={"fuse_size_mb": 0.1}) as store:
            store.broadcast(["a", "b"], [a, b], out=[b, a])
        return a.min(), a.max(), b.min(), b.max()

    assert job().run(work) == [(10, 10, 1, 1)] * 2


def test_a_signal_handler_that_breaks_into_a_call_is_refused_and_the_call_goes_on(job):
    def work(rank):
        total, refusals, send = np.ones(1, "float32"), [], Link.send

        def handler(*_):
            Link.send = send
            for call in (lambda: store.pull(0, out=total), kvref.shutdown):
                with pytest.raises(errors.StateError, match="signal handler"):
                    call()
                refusals.append(call)

        with kvref.create("dist_sync") as store:
            store.init(0, total)
            signal.signal(signal.SIGUSR1, handler)
            Link.send = lambda *message: (send(*message), signal.raise_signal(signal.SIGUSR1))
            store.pushpull(0, total)
        return total[0], len(refusals)

    assert job().run(work) == [(2, 2)] * 2


def test_small_keys_travel_in_one_message_to_each_server_and_rules_go_with_them(job):
    def work(rank):
        params = [kvref.Parameter(f"p{i}", np.zeros(3, "float32"), kvref.devices(1)) for i in range(20)]
        with kvref.Trainer(params, "sgd", {"learning_rate": 1}, kvstore="dist_sync") as trainer:
            exchanges, exchange = [], Link.exchange

            def counted(link, store, calls, **options):
                calls = list(calls)
                exchanges.append([type(call.body).__name__ for call in calls])
                exchange(link, store, calls, **options)

            Link.exchange = counted
            for param in params:
                param.set_grad(kvref.array(np.ones(3, "float32")))
            trainer.step(1)
            return list(exchanges), kvref.to_numpy(params[0].data())[0]

    due = [["Gather"], ["Retune", "Retune", "Transfer", "Transfer"]], -2
    assert job(servers=2).run(work) == [due, due]


def test_joining_twice_and_coming_back_keep_one_link(job):
    def work(rank):
        totals = []
        for _ in range(2):
            kvref.init()
            link = membership.current().link
            kvref.init()
            store, total = kvref.create("dist_sync"), np.array([rank + 1], "float32")
            assert membership.current().link is link
            store.init(0, total)
            store.pushpull(0, total)
            kvref.shutdown()
            with pytest.raises(errors.StateError, match="shutdown"):
                store.barrier()
            totals.append(total[0])
        return totals

    assert job().run(work) == [[3, 3]] * 2


def test_a_forked_child_is_refused_and_harms_nothing(job):
    def work(rank):
        with kvref.create("dist_sync") as store:
            if (child := os.fork()) == 0:
                try:
                    store.barrier()
                except errors.StateError:
                    store.close()
                    os._exit(7)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            store.barrier()
        return status

    assert job().run(work) == [7, 7]


ZEROS = np.zeros(3, "float32")


def crossed(keys):
    def call(store, rank):
        store.init(keys, [ZEROS, ZEROS])
        store.pushpull(keys[rank], ZEROS.copy())

    return call


MISMATCHES = {
    "shape": (
        lambda store, rank: (store.init("w", np.zeros(3 + rank, "float32")), store.barrier()),
        r"'w'.*\(3,\).*worker 1.*\(4,\)",
    ),
    "optimizer": (
        lambda store, rank: store.set_optimizer(kvref.optimizer.create(["sgd", "adam"][rank])),
        "Worker 0 called set_optimizer.*sgd.*worker 1 called set_optimizer.*adam",
    ),
    "average": (
        lambda store, rank: (store.init(0, ZEROS), store.pushpull(0, ZEROS.copy(), average=bool(rank))),
        "worker 1 called push with average=True",
    ),
    "crossed on server 0": (crossed([4, 5]), "wait for each other.*worker 1 to push key 4.*worker 0 to push key 5"),
    "crossed on server 1": (crossed([2, 3]), "wait for each other.*key 2.*key 3"),
    "crossed on both": (crossed([3, 4]), "wait for each other.*key 3.*key 4"),
    "crossed with long names": (crossed(["\1" * 1024, "\2" * 1024]), "wait for each other"),
    "closed": (lambda store, rank: store.close() if rank else store.barrier(), "closed by worker 1"),
}


def test_calls_that_do_not_fit_fail_their_store_and_no_other(job):
    def work(rank):
        bystander = kvref.create("dist_sync")
        for name, (call, complaint) in MISMATCHES.items():
            store = kvref.create("dist_sync")
            if name == "closed" and rank:
                with contextlib.suppress(errors.MismatchError):  # the news may reach server 1 before this close does
                    call(store, rank)
            else:
                with pytest.raises(errors.MismatchError, match=complaint):
                    call(store, rank)
            store.close()
            bystander.barrier()
        with pytest.raises(errors.MismatchError, match=r"create\('dist_sync'\).*create\('dist_async'\)"):
            kvref.create(["dist_sync", "dist_async"][rank])
        bystander.barrier()
        return "done"

    assert job(servers=2).run(work) == ["done"] * 2


def test_a_refused_argument_changes_nothing(job):
    def work(rank):
        with kvref.create("dist_sync") as store:
            store.init("w", ZEROS)
            for bad in (
                lambda: store.init("w", ZEROS),
                lambda: store.push("v", ZEROS),
                lambda: store.push("w", np.ones(4, "float32")),
                lambda: store.push(["w", "w"], [np.ones(3, "float32"), np.ones(3, "float64")]),
                lambda: store.set_updater(print),
            )[: 5 * rank]:
                with pytest.raises((errors.ArgumentError, errors.StateError)):
                    bad()
            total = np.ones(3, "float32")
            store.pushpull("w", total)
        return total.tolist()

    assert job().run(work) == [[2, 2, 2]] * 2


@pytest.mark.parametrize(("name", "hint"), [("dist_sync", "kvref launch"), ("mpi", "under mpirun")])
def test_without_a_launcher_the_error_says_how_to_start(name, hint):
    with pytest.raises(errors.ClusterError, match=hint):
        kvref.create(name)
