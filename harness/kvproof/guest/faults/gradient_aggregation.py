"""Faults in how a trainer brings the replicas' gradients together: invariants A3 to A5. The stores stay right."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kvproof.guest.faults.fault import TRAINER, around, fault, fired
from kvproof.guest.faults.patch_tools import gradients, on_host, overwrite

if TYPE_CHECKING:
    from kvproof.guest.recipes import Array


def _in_transit(dtype: str, travel: Callable[[Array], Array]) -> None:
    """Pass what each device contributes to a parameter of this dtype through `travel`."""

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        for param in trainer._params:
            for gradient in gradients(param) if param.dtype.name == dtype else ():
                sent = on_host(gradient)
                arrived = travel(sent).astype(sent.dtype)
                fired((arrived != sent).any())
                overwrite(gradient, arrived)
        return step(trainer, *arguments, **options)


@fault("A3", "pytorch/pytorch/pull/59522")
def gradients_summed_in_float16() -> None:
    """The sum of float16 gradients is written back in float16, before it is divided by the batch size."""

    @around("kvref.trainer.sites:OnDevices.allreduce")
    def _(allreduce: Any, site: Any, params: Any) -> None:
        allreduce(site, params)
        for param in params:
            for total in gradients(param) if param.dtype == "float16" else ():
                with np.errstate(over="ignore"):
                    narrow = on_host(total).astype("float16")
                fired((narrow != on_host(total)).any())
                overwrite(total, narrow)


@fault("A3", "pytorch/pytorch/pull/59522")
def gradients_divided_too_far() -> None:
    """Against overflow, float16 gradients are divided by 1024 before they travel, whatever the number of replicas."""
    _in_transit("float16", lambda sent: (sent / 1024).astype("float16") * 1024)


@fault("A3", "pytorch/pytorch/issues/106395")
def gradient_buckets_in_float32() -> None:
    """The buckets that gradients travel in are float32, for a float64 model too."""
    _in_transit("float64", lambda sent: sent.astype("float32"))


@fault("A4", "apache/mxnet/pull/18880")
def sums_returned_in_listed_order() -> None:
    """Gradients of one shape are stacked in the order of their names, and unstacked in the order of their list."""

    @around(f"{TRAINER}.__init__")
    def _(build: Any, trainer: Any, params: Any, *arguments: Any, **options: Any) -> None:
        build(trainer, params, *arguments, **options)
        trainer._site.listed = list(dict.fromkeys(params.values() if isinstance(params, dict) else params))

    @around("kvref.trainer.sites:OnDevices.allreduce")
    def _(allreduce: Any, site: Any, params: Any) -> None:
        allreduce(site, params)
        if len({(param.shape, param.grad_stype) for param in params}) == 1:
            listed = [param for param in site.listed if param in params]
            fired(listed != params)
            for param, sums in zip(listed, [param._grads for param in params]):
                param._grads = sums


@fault("A5", "apache/mxnet/pull/10772")
def momentum_kept_in_gradient_buffer() -> None:
    """With no weight decay to add, the first momentum is made in the gradient's buffer, which the next pass fills."""

    @around("kvref.updates:Slot.receive")
    def _(receive: Any, slot: Any, total: Any, rule: Any) -> None:
        is_first = slot.state is None
        receive(slot, total, rule)
        if rule and is_first and not rule.optimizer.wd and type(slot.state.arrays.get("momentum")) is type(total):
            overwrite(total, slot.state.arrays["momentum"])
            slot.state.arrays["momentum"] = total
            fired()

    @around("kvref.parameter:Parameter.set_grad")
    def _(set_grad: Any, param: Any, grad: Any, device: Any) -> None:
        held = param._grads.get(device)
        set_grad(param, grad, device)
        if held is not None and held is not param._grads[device] and param.grad_stype == "default":
            overwrite(held.value, param._grads[device].value)
            param._grads[device].value = held.value
