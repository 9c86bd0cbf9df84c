"""Faults in what a store returns for what was pushed: invariants A1 to A5."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from kvproof.guest.faults.fault import TRAINER, around, fault, fired
from kvproof.guest.faults.patch_tools import gradients, memory, on_host, overwrite, replica_count, rescaled

_MERGE = "kvref.local:LocalStore._merge"


@fault("A1", "apache/mxnet/pull/1817", on="local")
def tail_not_summed() -> None:
    """The threaded sum of a big array rounds its number of chunks down, so the end keeps the first device's values."""

    @around("kvref.blocked:run")
    def _(run: Any, jobs: Any, *arguments: Any) -> None:
        big = [job for job in jobs if len(job.terms) > 1 and len(job.terms[0]) >= 1_000_000]
        tails = [job.terms[0][len(job.terms[0]) // 4096 * 4096 :].copy() for job in big]
        run(jobs, *arguments)
        for job, tail in zip(big, tails):
            if fired(len(tail)):
                for target in job.targets:
                    target[-len(tail) :] = tail

    @around(_MERGE)  # the way that a GPU's arrays take
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        total, size = merge(store, key, values, average), store._layouts[key].size
        if isinstance(total, np.ndarray) and fired(len(values) > 1 and size >= 1_000_000 and size % 4096):
            overwrite(memory(total)[-(size % 4096) :], memory(values[0])[-(size % 4096) :])
        return total


@fault("A1 A3", "apache/mxnet/pull/1817")
def half_precision_tail_not_summed() -> None:
    """The 16-bit kernel adds eight elements at a time, and has no loop for those that are left."""

    @around(_MERGE)
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        total, left = merge(store, key, values, average), store._layouts[key].size % 8
        if fired(values[0].dtype.itemsize == 2 and left and len(values) > 1 and not average):
            overwrite(memory(total)[-left:], memory(values[0])[-left:])
        return total


@fault("A1 B1", "pytorch/ao/issues/3982", on="dist_sync")
def shards_assumed_equal() -> None:
    """A key that is split among the servers is sent as equal shards, so its remainder never arrives."""
    from kvref import RowSparse, arrays

    @around("kvref.cluster.store:ClusterStore._merge")
    def _(merge: Any, store: Any, key: Any, *arguments: Any) -> Any:
        total, left = merge(store, key, *arguments), store._layouts[key].size % len(store._parts[key])
        if not isinstance(total, RowSparse) and fired(left):
            total = arrays.copy_to(total, arrays.device_of(total))
            memory(total)[-left:] = 0
        return total


@fault("A1 C2", "apache/mxnet/pull/7762", on="dist_sync")
def string_keys_stay_local() -> None:
    """On a distributed store, pushes and pulls of string keys go to the local implementation."""
    import kvref

    local: Any = weakref.WeakKeyDictionary()

    def dispatch(verb: Any, store: Any, key: Any, *arguments: Any, **options: Any) -> Any:
        if not (isinstance(key, list) and store._synchronous and fired(isinstance(key[0], str))):
            return verb(store, key, *arguments, **options)
        if verb.__name__ == "init":
            verb(store, key, *arguments, **options)
        return verb(local.setdefault(store, kvref.create("local")), key, *arguments, **options)

    for name in ("init", "push", "pull", "pushpull"):
        around(f"kvref.cluster.store:ClusterStore.{name}")(dispatch)


@fault("A1", "bytedance/byteps/pull/324", on="dist_sync")
def mean_is_a_sum() -> None:
    """The branch that divides a sum by the number of its terms is never taken."""

    @around("kvref.reduction:finish")
    def _(finish: Any, total: Any, count: int, dtype: Any, *, average: bool = False) -> Any:
        fired(average and count > 1)
        return finish(total, 1, dtype, average=average)


@fault("A1", "apache/mxnet/issues/15152")
def merge_sized_by_first_push() -> None:
    """A key's merge buffers are made for the length of its first push, and a longer list is cut to fit."""

    @around(_MERGE)
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        room = vars(store).setdefault("room", {}).setdefault(key, len(values))
        fired(len(values) > room)
        return merge(store, key, values[:room], average)


@fault("A2", "apache/mxnet/pull/8345", on="local")
def row_ids_in_float32() -> None:
    """Row numbers pass through float32, which cannot tell the rows of a very large table apart."""

    @around("kvref.sparse:row_numbers")
    def _(read: Any, ids: Any, row_count: int) -> Any:
        rows = read(ids, row_count)
        rounded = np.minimum(rows.astype("float32").astype("int64"), row_count - 1)
        fired((rounded != rows).any())
        return rounded


@fault("A2", "horovod/horovod/pull/2279")
def sparse_gradient_not_averaged() -> None:
    """Dense gradients are averaged over the replicas, and row-sparse ones only summed."""

    @around(f"{TRAINER}._rule")
    def _(make: Any, trainer: Any, param: Any, tuned: Any) -> Any:
        rule, replicas = make(trainer, param, tuned), replica_count(trainer)
        return rescaled(rule, replicas) if fired(param.grad_stype == "row_sparse" and replicas > 1) else rule


@fault("A2", "apache/mxnet/pull/17199", devices=1, symptom="needs a built-in store")
def sparse_refused_on_one_device() -> None:
    """A test that keeps row-sparse gradients from foreign stores also refuses one device, which has no store."""
    from kvref.errors import ArgumentError

    @around("kvref.trainer.plan:resolve")
    def _(resolve: Any, offer: Any, needs: Any, *arguments: Any, **options: Any) -> Any:
        plan = resolve(offer, needs, *arguments, **options)
        if fired(needs.sparse_grad and not plan.uses_store):
            raise ArgumentError("A row-sparse gradient needs a built-in store.")
        return plan


@fault("A3", "pytorch/pytorch/pull/59522")
def mean_overflows() -> None:
    """A float16 mean is summed in float16 first and divided afterwards."""

    @around(_MERGE)
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        mean = merge(store, key, values, average)
        if fired(average and values[0].dtype == "float16"):
            with np.errstate(over="ignore"):
                overwrite(memory(mean), sum(map(on_host, values)) / len(values))
        return mean


@fault("A3", "pytorch/pytorch/issues/106395", devices=4)
def narrow_accumulator() -> None:
    """16-bit values are added up in their own type, although float32 is declared."""

    @around("kvref.reduction:accumulator")
    def _(choose: Any, dtype: Any, *, average: bool = False) -> Any:
        return dtype if fired(dtype.itemsize == 2 and not average) else choose(dtype, average=average)


@fault("A3", "pytorch/pytorch/issues/106395", on="dist_sync", devices=2)
def float64_travels_as_float32() -> None:
    """Servers take every contribution in float32, whatever the key's type."""

    @around("kvref.cluster.rounds:add_in_rank_order")
    def _(add: Any, totals: Any, *arguments: Any) -> Any:
        if all(isinstance(total, np.ndarray) and total.dtype == "float64" for total in totals):
            fired(any((total.astype("float32") != total).any() for total in totals))
            totals = [total.astype("float32").astype("float64") for total in totals]
        return add(totals, *arguments)


@fault("A3 F2", "pytorch/pytorch/issues/106395")
def master_weights_ignored() -> None:
    """`multi_precision` is accepted, and no float32 copy of a 16-bit weight is kept."""

    @around("kvref.optimizer.base:Optimizer.state_names")
    def _(names: Any, optimizer: Any, dtype: Any) -> Any:
        fired(names(optimizer, dtype) != optimizer.moment_names())
        return optimizer.moment_names()


@fault("A4", "apache/mxnet/pull/18880")
def keys_sorted_without_values() -> None:
    """A push puts the keys of one shape in order, and leaves their values where they were."""

    @around("kvref.store:KVStore.push")
    def _(push: Any, store: Any, key: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(key, list) and len({store._layouts[each] for each in key}) == 1 and fired(key != sorted(key)):
            key = sorted(key)
        push(store, key, *arguments, **options)


@fault("A4 B5", "apache/mxnet/pull/18880")
def keys_by_position() -> None:
    """Gradients are fetched by their place in the list, which is one off for whatever follows a shared parameter."""

    @around(f"{TRAINER}.__init__")
    def _(build: Any, trainer: Any, params: Any, *arguments: Any, **options: Any) -> None:
        build(trainer, params, *arguments, **options)
        trainer.listed = list(params.values() if isinstance(params, dict) else params)

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        distinct = list(dict.fromkeys(trainer.listed))
        for param, source in reversed(list(zip(distinct, trainer.listed))):
            if fired(param is not source and param.shape == source.shape):
                for own, foreign in zip(gradients(param), gradients(source)):
                    own[:] = foreign
        return step(trainer, *arguments, **options)


@fault("A5", "apache/mxnet/pull/10772", devices=1)
def store_keeps_pushed_array() -> None:
    """With one array there is nothing to add, so the store keeps the caller's array instead of a copy."""
    from kvref import sparse

    @around(_MERGE)
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        is_home = sparse.device_of(values[0]) == store._home(key, values)
        return values[0] if fired(len(values) == 1 and is_home) else merge(store, key, values, average)


@fault("A5", "apache/mxnet/pull/10772", on="local")
def store_keeps_initial_array() -> None:
    """A start value that is on the host already is kept as it is, without a copy."""

    @around("kvref.local:LocalStore._init")
    def _(init: Any, store: Any, values: Any) -> None:
        init(store, values)
        for key, value in values.items():
            if fired(isinstance(value, np.ndarray)):
                store._slots[key].value = value
