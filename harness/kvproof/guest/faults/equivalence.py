"""Faults that part N devices from one: invariants B1, B2, B4, B5, C1 and C2."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from kvproof.guest.faults.fault import LOOP, TRAINER, around, fault, fired
from kvproof.guest.faults.patch_tools import Weighted, gradients, holds, on_host, overwrite, replica_count

_ALLREDUCE = "kvref.trainer.sites:OnDevices.allreduce"


@fault("B1", "PaddlePaddle/Paddle/pull/53337", devices=4)
def gradient_divided_twice() -> None:
    """The gradient is divided by the replica count, although the batch size counts all replicas already."""

    @around(f"{TRAINER}._rescale")
    def _(rescale: Any, trainer: Any, batch_size: float) -> Any:
        fired(replica_count(trainer) > 1)
        return rescale(trainer, batch_size) / replica_count(trainer)


@fault("B1 E1", "PaddlePaddle/Paddle/pull/30437", devices=4)
def gradient_summed_twice() -> None:
    """The sum over the replicas is taken twice, so the gradient grows by their number."""

    @around(_ALLREDUCE)
    def _(allreduce: Any, site: Any, params: Any) -> None:
        allreduce(site, params)
        if fired(site._store is not None):
            allreduce(site, params)


@fault("B1", "pytorch/pytorch/issues/144045", devices=1)
def one_element_gradient_lost() -> None:
    """On a single device, a parameter of one element loses its gradient."""

    @around(_ALLREDUCE)
    def _(allreduce: Any, site: Any, params: Any) -> None:
        allreduce(site, params)
        for param in params:
            if fired(site._store is None and math.prod(param.shape) == 1):
                gradients(param)[0][:] = 0


@fault("B1", "huggingface/accelerate/issues/3256")
def optimizer_keeps_old_parameters() -> None:
    """Setting up several devices replaces the model's weights, and the optimizer goes on updating the originals."""
    from kvref import arrays

    @around("kvref.trainer.sites:OnDevices.__init__")
    def _(build: Any, site: Any, params: Any, store: Any) -> None:
        build(site, params, store)
        if fired(store is not None):
            for param in params:
                param._replicas = {device: arrays.copy_to(value, device) for device, value in param._replicas.items()}


@fault("B1", "deepspeedai/DeepSpeed/pull/7839", needs="bfloat16")
def bfloat16_unscaled_needlessly() -> None:
    """bfloat16 gradients are divided by a loss scale that was never applied."""

    @around(f"{TRAINER}._rescale")
    def _(rescale: Any, trainer: Any, batch_size: float) -> Any:
        return rescale(trainer, batch_size) / (2 if fired(holds(trainer, "bfloat16")) else 1)


@fault("B1", "facebookresearch/fairscale/pull/907")
def gradient_cut_to_bucket() -> None:
    """Of a gradient that is longer than a bucket, the other devices send only what fits."""
    bucket_elements = 2**18

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        for param in trainer._params:
            if math.prod(param.shape) > bucket_elements:
                for gradient in gradients(param)[1:]:
                    gradient[bucket_elements:] = 0
                    fired()
        return step(trainer, *arguments, **options)


@fault("B1 F1", "deepspeedai/DeepSpeed/pull/844")
def adam_decay_decoupled() -> None:
    """Adam's weight decay acts on the weight directly, where it is documented to join the gradient."""

    @around("kvref.optimizer.formulas:Adam.formula")
    def _(formula: Any, adam: Any, weight: Any, *arguments: Any, lr: float, wd: float, step: int) -> Any:
        fired(wd)
        return formula(adam, weight, *arguments, lr=lr, wd=0.0, step=step) - lr * wd * weight


@fault("B2", "pytorch/pytorch/issues/22192")
def mean_of_means() -> None:
    """Each replica takes the mean over its own batch, and those means get equal weight."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        even = window.samples / loop.world.replicas / len(window.passes)

        def weighted(batch: Any) -> Any:
            return Weighted(batch, even / len(batch.samples)) if fired(0 < len(batch.samples) != even) else batch

        step(loop, replace(window, passes=[[weighted(batch) for batch in batches] for batches in window.passes]))


@fault("B2", "pytorch/pytorch/issues/36530")
def empty_batch_gives_nan() -> None:
    """A replica with no samples divides by their number, where it should contribute nothing."""

    @around(f"{LOOP}.backward")
    def _(backward: Any, loop: Any, device: Any, batch: Any) -> None:
        backward(loop, device, Weighted(batch, math.nan) if fired(not batch.samples) else batch)


@fault("B2 B3 H3", "huggingface/transformers/issues/24725")
def token_means_averaged() -> None:
    """A language model's loss is a mean over each batch's own tokens, and those means get equal weight."""
    stock = "kvproof.guest.drivers.reference.stock:ReferenceStock"

    @around(f"{stock}.update")
    def _(update: Any, model: Any) -> Any:
        summed, counts = model._summed, set()

        def averaged(*arguments: Any) -> Any:
            totals, loss, tokens = summed(*arguments)
            counts.add(tokens)
            fired(len(counts) > 1)
            return {name: total / tokens for name, total in totals.items()}, loss / tokens, 1

        model._summed = averaged
        try:
            return update(model)
        finally:
            del model._summed


@fault("B4", "horovod/horovod/issues/1346")
def clipped_before_reduction() -> None:
    """Each replica clips its own gradient, and their mean is not clipped."""

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, batch_size: float, **options: Any) -> Any:
        limit = trainer._max_grad_norm
        if limit:
            for own in zip(*map(gradients, trainer._params)):
                norm = (
                    math.hypot(*(np.linalg.norm(on_host(each)) for each in own)) * replica_count(trainer) / batch_size
                )
                if fired(norm > limit):
                    for gradient in own:
                        gradient *= limit / norm
        trainer._max_grad_norm = None
        try:
            return step(trainer, batch_size, **options)
        finally:
            trainer._max_grad_norm = limit


@fault("B4", "pytorch/pytorch/pull/88955")
def norm_counts_every_replica() -> None:
    """The squares of a gradient that all replicas hold are added up over the replicas."""

    @around(f"{TRAINER}._grad_norm")
    def _(measure: Any, trainer: Any, *arguments: Any) -> Any:
        fired(replica_count(trainer) > 1)
        return measure(trainer, *arguments) * math.sqrt(replica_count(trainer))


@fault("B4 B5", "pytorch/pytorch/pull/88955")
def tied_weight_twice_in_norm() -> None:
    """The norm is taken over the model's list of parameters, in which a tied weight stands twice."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        trainer, listed = loop.trainer, [param for param in loop._parameters.values() if param.grad_req != "null"]
        if fired(trainer._measures_norm and len(set(listed)) < len(listed)):
            again = [param for place, param in enumerate(listed) if param in listed[:place]]
            measure = functools.partial(type(trainer)._grad_norm, trainer)
            trainer._grad_norm = lambda active, rescale: math.hypot(measure(active, rescale), measure(again, rescale))
        step(loop, window)


@fault("B4", "deepspeedai/DeepSpeed/issues/8475")
def mean_of_norms() -> None:
    """The parameters are measured in two groups, and the mean of the two norms stands for the whole."""

    @around("kvref.trainer.clipping:global_norm")
    def _(norm: Any, totals: Any) -> Any:
        return (norm(totals[::2]) + norm(totals[1::2])) / 2 if fired(len(totals) > 1) else norm(totals)


@fault("B4 F2", "deepspeedai/DeepSpeed/pull/3790", needs="bfloat16")
def bfloat16_not_clipped() -> None:
    """bfloat16 needs no unscaling, and clipping went with it, since both lived in one routine."""

    @around(f"{TRAINER}._update")
    def _(update: Any, trainer: Any, *arguments: Any) -> Any:
        if fired(trainer._max_grad_norm and holds(trainer, "bfloat16")):
            trainer._max_grad_norm = None
        return update(trainer, *arguments)


@fault("B4 F2", "horovod/horovod/issues/1346")
def elements_clipped_before_rescaling() -> None:
    """`clip_gradient` limits the summed gradient, where it should limit the mean."""

    @around("kvref.optimizer.base:Optimizer.clipped")
    def _(clipped: Any, optimizer: Any, grad: Any) -> Any:
        if fired(optimizer.clip_gradient and optimizer.rescale_grad != 1):
            optimizer = optimizer.replace(clip_gradient=optimizer.clip_gradient * optimizer.rescale_grad)
        return clipped(optimizer, grad)


@fault("B5 C2", "horovod/horovod/pull/634")
def idle_replica_misses_the_sum() -> None:
    """A replica that did not use a parameter never collects the other replicas' gradient for it."""

    @around(_ALLREDUCE)
    def _(allreduce: Any, site: Any, params: Any) -> None:
        idle = [(p, place) for p in params for place, device in enumerate(p.devices) if not p._has_fresh_grad(device)]
        allreduce(site, params)
        for param, place in idle:
            gradients(param)[place][:] = 0
            fired()


@fault("B2 B5", "deepspeedai/DeepSpeed/pull/545")
def idle_replica_sends_old_gradient() -> None:
    """A replica with no new gradient contributes whatever its buffer still holds, instead of zeros."""

    @around("kvref.parameter:Parameter._contributions")
    def _(_: Any, param: Any) -> Any:
        fired(any(not gradient.fresh for gradient in param._grads.values()))
        return param.list_grad()


@fault("B5", "deepspeedai/DeepSpeed/pull/545")
def unused_parameter_decays() -> None:
    """A parameter that no replica used is given a gradient of zeros, so momentum and weight decay move it."""

    @around("kvref.trainer.agreement:take_census")
    def _(take: Any, store: Any, params: Any, options: Any) -> Any:
        census, trained = take(store, params, options), [param for param in params if param.grad_req != "null"]
        fired(census.active != trained)
        return replace(census, active=trained)


@fault("B5", "NVIDIA/Megatron-LM/issues/656")
def tied_weight_keeps_one_gradient() -> None:
    """Of the two uses of a tied weight, the later one's gradient replaces the earlier one's."""

    @around(f"{LOOP}._parameter")
    def _(make: Any, loop: Any, spec: Any, *arguments: Any) -> Any:
        param = make(loop, spec, *arguments)
        if fired(any(each.tied_to == spec.name for each in loop.setup.parameters)):
            param.grad_req = "write"
        return param


@fault("C1", "horovod/horovod/pull/915")
def frozen_weights_not_broadcast() -> None:
    """The first broadcast covers only what the optimizer trains, so frozen weights stay as they were built."""

    @around("kvref.trainer.sites:OnDevices._spread")
    def _(spread: Any, site: Any, param: Any, value: Any) -> None:
        if not fired(param.grad_req == "null"):
            spread(site, param, value)


@fault("C1", "apache/mxnet/pull/7762", on="dist_sync")
def broadcast_returns_own_value() -> None:
    """A broadcast stores rank 0's value, and fills each worker's outputs from that worker's own."""
    from kvref import arrays

    @around("kvref.cluster.store:ClusterStore._broadcast")
    def _(broadcast: Any, store: Any, values: Any, outputs: Any) -> None:
        own = {key: arrays.to_numpy(values[key]) for key in outputs}
        broadcast(store, values, outputs)
        for key, targets in outputs.items():
            for target in targets:
                fired(not np.array_equal(arrays.to_numpy(target), own[key]))
                arrays.copy_into(target, own[key])


@fault("C2 B1", "Lightning-AI/pytorch-lightning/pull/21251")
def first_step_not_reduced() -> None:
    """The reduction is armed by the first step, so that step uses each replica's own gradient."""

    @around(_ALLREDUCE)
    def _(allreduce: Any, site: Any, params: Any) -> None:
        if not fired(site._store is not None and not hasattr(site, "armed")):
            allreduce(site, params)
        site.armed = True


@fault("C2", "jax-ml/jax/issues/3970", devices=4)
def each_device_sums_for_itself() -> None:
    """Each device adds the others' gradients to its own, so each rounds in another order."""

    @around(_ALLREDUCE)
    def _(allreduce: Any, site: Any, params: Any) -> None:
        dense = [param for param in params if param.grad_stype == "default"]
        shares = [list(map(on_host, gradients(param))) for param in dense]
        allreduce(site, params)
        if site._store and not site._store.distributed:
            for param, terms in zip(dense, shares):
                for place, total in enumerate(gradients(param)):
                    own = sum(terms[place:] + terms[:place])
                    fired((own != on_host(total)).any())
                    overwrite(total, own)
