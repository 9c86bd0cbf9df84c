"""Faults in samplers and in what a run reports: invariants H1 to H3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvproof.guest.faults.fault import LOOP, TRAINER, around, fault, fired

_NEW_SAMPLER = "kvref.sampler:ShardSampler.__init__"


@fault("H1", "huggingface/accelerate/issues/209")
def drop_last_forgotten() -> None:
    """Preparing a loader for several replicas resets `drop_last` to its default."""

    @around(f"{LOOP}.fit")
    def _(fit: Any, loop: Any, dataset: Any, *arguments: Any) -> None:
        fit(loop, replace(dataset, drop_last=False) if fired(dataset.drop_last) else dataset, *arguments)


@fault("H1", "huggingface/transformers/pull/37923")
def remainder_dropped() -> None:
    """The length of a shard is rounded down, so the last samples of an epoch are never served."""

    @around(_NEW_SAMPLER)
    def _(build: Any, sampler: Any, *arguments: Any, **options: Any) -> None:
        build(sampler, *arguments, **options)
        if fired(sampler.remainder != "drop" and sampler.length % sampler.num_shards):
            sampler.remainder = "drop"


@fault("H1", "horovod/horovod/issues/3143")
def each_replica_shuffles_alone() -> None:
    """Each replica keeps an order of its own, so their shares overlap and leave gaps."""

    @around(_NEW_SAMPLER)
    def _(build: Any, sampler: Any, *arguments: Any, **options: Any) -> None:
        build(sampler, *arguments, **options)
        fired(sampler.shuffle and sampler.shard)
        sampler.seed += sampler.shard


@fault("H2", "Lightning-AI/pytorch-lightning/issues/2703")
def never_shuffled() -> None:
    """The sampler that is put in for several replicas does not shuffle."""

    @around(_NEW_SAMPLER)
    def _(build: Any, sampler: Any, *arguments: Any, **options: Any) -> None:
        build(sampler, *arguments, **options)
        if fired(sampler.shuffle and sampler.num_shards > 1):
            sampler.shuffle = False


@fault("H2", "Lightning-AI/pytorch-lightning/issues/21447")
def shuffled_unasked() -> None:
    """Wrapping an ordered sampler for several replicas turns shuffling on."""

    @around(_NEW_SAMPLER)
    def _(build: Any, sampler: Any, *arguments: Any, **options: Any) -> None:
        build(sampler, *arguments, **options)
        if fired(not sampler.shuffle and sampler.num_shards > 1):
            sampler.shuffle = True


@fault("H2", "Lightning-AI/pytorch-lightning/issues/2703")
def same_order_each_epoch() -> None:
    """The sampler is never told the epoch, so it shuffles each one alike."""

    @around("kvref.sampler:ShardSampler._order")
    def _(order: Any, sampler: Any, epoch: int) -> Any:
        fired(sampler.shuffle and epoch)
        return order(sampler, 0)


@fault("H3", "huggingface/accelerate/pull/4235")
def padding_counted_in_metric() -> None:
    """The record of which samples only pad the last batch is lost, so an evaluation counts them."""
    import kvref

    padded = kvref.ShardSampler.num_padded.fget  # type: ignore[attr-defined]
    kvref.ShardSampler.num_padded = property(lambda sampler: 0 * fired(padded(sampler)))  # type: ignore[assignment, method-assign]


@fault("H3", "PaddlePaddle/Paddle/pull/53337", on="dist_sync")
def loss_of_one_rank_reported() -> None:
    """Each rank reports the mean loss of its own samples as that of the step."""

    @around(f"{LOOP}.loss")
    def _(_: Any, loop: Any) -> Any:
        fired(loop.world.ranks > 1)
        return sum(batch.loss(weights) for batch, weights in loop._seen) * loop.world.ranks / loop._samples


@fault("H3", "pytorch/pytorch/pull/88955")
def norm_reported_after_clipping() -> None:
    """The reported norm is measured after clipping, so it never exceeds the limit."""

    @around(f"{TRAINER}._update")
    def _(update: Any, trainer: Any, *arguments: Any) -> Any:
        report, limit = update(trainer, *arguments), trainer._max_grad_norm
        return replace(report, grad_norm=limit) if fired(limit and report.grad_norm > limit) else report


@fault("H3", "huggingface/transformers/pull/11144")
def next_rate_reported() -> None:
    """The learning rate is logged after the schedule has moved on, so it is that of the next step."""

    @around(f"{LOOP}.learning_rate")
    def _(used: Any, loop: Any) -> Any:
        coming = loop.trainer.optimizer.rate(loop.trainer.num_update + 1)
        fired(coming != used(loop))
        return coming
