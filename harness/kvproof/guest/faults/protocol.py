"""Faults in rounds, reads, waits and starting up: invariants E1 to E4."""

from __future__ import annotations

from typing import Any

import numpy as np

from kvproof.guest.faults.fault import LOOP, around, fault, fired
from kvproof.guest.faults.patch_tools import memory


@fault("E1", "PaddlePaddle/Paddle/issues/7964", on="dist_sync")
def resent_push_applied_again() -> None:
    """A server takes a push that arrives a second time for a new one."""
    from kvref.cluster import items

    @around("kvref.cluster.server:Server._take")
    def _(take: Any, server: Any, request: Any, arrays: Any) -> None:
        rank, store = request.rank, server.stores.get(request.store)
        is_push = store and not store.failure and getattr(request.body, "write", None) == "push"
        if fired(is_push and server._inboxes[rank].is_repeat(request.sequence)):
            left = iter(arrays)
            for item in request.body.items:
                part, rule = store.part_named(rank, item), store.rule_for(rank, item.key)
                part.apply([items.contribution_of("push", item, part, left, rank=rank, rule=rule)])
        take(server, request, arrays)


@fault("E1", "PaddlePaddle/Paddle/issues/7964", on="dist_async")
def second_push_taken_for_a_resend() -> None:
    """A push of the same keys, with no pull since the last, is dropped as a repeat."""
    cluster_store = "kvref.cluster.store:ClusterStore"

    @around(f"{cluster_store}._push")
    def _(push: Any, store: Any, pushes: Any, average: bool) -> None:
        if not fired(getattr(store, "unread", None) == set(pushes)):
            push(store, pushes, average)
        store.unread = set(pushes)

    @around(f"{cluster_store}._pull")
    def _(pull: Any, store: Any, outputs: Any) -> None:
        store.unread = None
        pull(store, outputs)


@fault("E1", "PaddlePaddle/Paddle/issues/7465", on="dist_sync", races="protocol.exactly_once")
def round_closed_by_count() -> None:
    """A server closes a round when it holds enough pushes, without looking at who sent them."""

    @around("kvref.cluster.rounds:HeldPart.next_round")
    def _(next_round: Any, part: Any) -> Any:
        waiting = [(queue, each) for queue in part.queues for each in queue if each.verb == "push"]
        workers = len(part.queues)
        if not fired(part._synchronous and len(waiting) >= workers and not part.round_is_complete()):
            return next_round(part)
        return [queue.popleft() for queue, _ in waiting[:workers]]


@fault("E1 A1", "PaddlePaddle/Paddle/issues/7465", on="dist_sync", workers=3)
def last_rank_left_out() -> None:
    """A server has room for the pushes of two workers, and leaves out those of any others."""

    @around("kvref.cluster.rounds:HeldPart.total")
    def _(total: Any, part: Any, pushes: Any) -> Any:
        fired(len(pushes) > 2)
        return total(part, pushes[:2])


@fault("E1", "deepspeedai/DeepSpeed/pull/7839")
def gradient_used_twice() -> None:
    """A step does not mark its gradients as used, so a second step applies them again."""

    @around("kvref.parameter:Parameter._use_up_grads")
    def _(use_up: Any, param: Any) -> None:
        use_up(param)
        if fired(param.grad_req == "write"):
            for gradient in param._grads.values():
                gradient.fresh = True


@fault("E2", "apache/mxnet/pull/17007", on="dist_sync")
def pull_does_not_wait() -> None:
    """A server answers a pull at once, although the round of the worker's last push is still open."""

    @around("kvref.cluster.hosted:HostedStore.can_serve")
    def _(can_serve: Any, store: Any, part: Any, rank: int, read: Any) -> Any:
        pushing = read == "value" and part.slot is not None and all(e.verb == "push" for e in part.queues[rank])
        return can_serve(store, part, rank, read) or fired(pushing)


@fault("E2 A3", "apache/mxnet/pull/17007")
def half_copy_one_step_behind() -> None:
    """The float16 copy of a master weight is refreshed before the update, not after it."""

    @around("kvref.optimizer.base:Optimizer.apply")
    def _(apply: Any, optimizer: Any, weight: Any, grad: Any, state: Any, **options: Any) -> Any:
        updated, after = apply(optimizer, weight, grad, state, **options)
        return (state.arrays["master"].astype(weight.dtype) if fired("master" in state.arrays) else updated), after


@fault("E2", "apache/mxnet/issues/6005")
def assignment_misses_the_store() -> None:
    """Weights that are assigned in mid-run reach the devices, and the store goes on with its own."""
    from kvref import arrays

    @around("kvref.parameter:Parameter.set_data")
    def _(assign: Any, param: Any, data: Any) -> None:
        if not fired(type(param._site).__name__ == "OnStore"):
            assign(param, data)
        for replica in param.list_data():
            arrays.copy_into(replica, data)


@fault("E3", "apache/mxnet/pull/7893", on="dist_sync", races="protocol.barrier")
def barrier_does_not_wait() -> None:
    """A barrier lets each worker through as it arrives."""

    @around("kvref.cluster.store:ClusterStore.barrier")
    def _(_: Any, store: Any) -> None:
        fired(store.num_workers > 1)


@fault("E3", "dmlc/ps-lite/commit/5b6075bcf3918df64686c6614302a88410c23d32", on="dist_sync", symptom="no progress")
def dead_worker_awaited() -> None:
    """Servers go on counting on a worker that they know to be dead, so the others wait for ever."""

    @around("kvref.cluster.server:Server.lose")
    def _(*_: Any) -> Any:
        fired()
        return []


@fault("E3", "horovod/horovod/pull/2647", on="dist_sync")
def dead_worker_ignored() -> None:
    """A step that fails for a lost worker is passed over in silence, and training goes on."""
    from kvref.errors import ClusterError

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        try:
            step(loop, window)
        except ClusterError:
            fired()


@fault("E4 C1", "apache/mxnet/pull/7893", on="dist_sync", races="init.slow_first")
def init_does_not_wait() -> None:
    """A worker's init returns before rank 0's value has come, and its first pull reads an empty key."""
    from kvref.updates import Slot

    @around("kvref.cluster.rounds:HeldPart.declare")
    def _(declare: Any, part: Any, *arguments: Any) -> None:
        declare(part, *arguments)
        if fired(part.slot is None):
            part.slot = Slot(np.zeros(part.shape, part.dtype))


@fault("E4", "PaddlePaddle/Paddle/pull/27706", on="local")
def second_init_overwrites() -> None:
    """A second init of a key is carried out like the first."""

    @around("kvref.keys:Directory.admit")
    def _(admit: Any, known: Any, pairs: Any) -> Any:
        return admit(type(known)() if fired(any(key in known for key, _ in pairs)) else known, pairs)


@fault("E4 C1", "horovod/horovod/pull/915", on="local")
def late_key_starts_at_zero() -> None:
    """Start values are sent with the first push, so a key that is added after it never gets its own."""

    @around("kvref.local:LocalStore._pushpull")
    def _(pushpull: Any, store: Any, *arguments: Any) -> None:
        store.has_started = True
        pushpull(store, *arguments)

    @around("kvref.local:LocalStore._init")
    def _(init: Any, store: Any, values: Any) -> None:
        init(store, values)
        if fired(hasattr(store, "has_started")):
            for key in values:
                memory(store._slots[key].value)[:] = 0


@fault("E4", "pytorch/pytorch/issues/74666", on="dist_sync", symptom="closed by kvref.shutdown")
def cannot_join_again() -> None:
    """Shutting down closes the connections and keeps them, so joining again finds a job that is of no use."""

    @around("kvref.cluster.membership:Membership.disconnect")
    def _(disconnect: Any, member: Any, **options: Any) -> None:
        link = member.link
        disconnect(member, **options)
        if fired(link):
            member.link = link


@fault("E4 E2", "apache/mxnet/pull/7893")
def start_up_overwrites_first_gradient() -> None:
    """Unless the caller waits, the first pull of one key in fifty lands late, in the buffer of the first gradient."""

    @around(f"{LOOP}.backward")
    def _(backward: Any, loop: Any, device: Any, batch: Any) -> None:
        backward(loop, device, batch)
        if not loop.setup.wait and not loop.trainer.num_update:
            for param in loop.trainer._params[49::50]:
                param.set_grad(param.data(device), device)
                fired()
