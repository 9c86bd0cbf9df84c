"""Reading a Trainer's arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kvref import factory, optimizer
from kvref.errors import ArgumentError
from kvref.optimizer import Optimizer
from kvref.parameter import Parameter
from kvref.store import KVStore
from kvref.trainer.plan import Needs, Offer

# A Trainer settles its plan before it creates a store, since creating a distributed one waits for the other workers.
_OFFERS_BY_NAME = {
    **dict.fromkeys(factory.LOCAL_TYPES, Offer(given_as_name=True)),
    **dict.fromkeys(factory.DISTRIBUTED_TYPES, Offer(given_as_name=True, distributed=True)),
    "local": Offer(given_as_name=True, updates_on_host=True),
    "dist_async": Offer(given_as_name=True, distributed=True, synchronous=False),
}


def distinct_parameters(params: object) -> list[Parameter]:
    """Give each parameter once, in the order of their names, which is the same on every worker."""
    listed = list(params.values()) if isinstance(params, Mapping) else params
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(p, Parameter) for p in listed):
        raise ArgumentError(f"params must be a list or dict of one or more kvref.Parameter, not {params!r:.80}.")
    by_name: dict[str, Parameter] = {}
    for param in listed:
        if by_name.setdefault(param.name, param) is not param:
            raise ArgumentError(f"Two parameters are named {param.name!r}. To tie weights, list one Parameter twice.")
        if param.devices != listed[0].devices:
            raise ArgumentError(
                f"All parameters must be on the same devices: {listed[0].name!r} is on {list(listed[0].devices)}, "
                f"and {param.name!r} on {list(param.devices)}."
            )
    return [by_name[name] for name in sorted(by_name)]


def chosen_optimizer(given: str | Optimizer, options: Mapping[str, Any] | None) -> Optimizer:
    if isinstance(given, Optimizer):
        if options:
            raise ArgumentError("optimizer_params goes with an optimizer's name; an optimizer object has its own.")
        return given
    if not isinstance(options, Mapping | None) or not all(isinstance(name, str) for name in options or ()):
        raise ArgumentError(f"optimizer_params must be a dict of arguments, not {options!r:.60}.")
    return optimizer.create(given, **(options or {}))


def offer_of(kvstore: str | KVStore | None) -> Offer | None:
    if kvstore is None:
        return None
    if not isinstance(kvstore, KVStore):
        return _OFFERS_BY_NAME[factory.type_name(kvstore)]
    require_no_optimizer(kvstore)
    return Offer(
        given_as_name=False,
        distributed=kvstore.distributed,
        synchronous=kvstore._synchronous,
    )


def require_no_optimizer(store: KVStore) -> None:
    store._require_open()
    if store._optimizer is not None or store._updater is not None:
        raise ArgumentError("A Trainer brings its own optimizer, so its store must have no optimizer or updater set.")


def needs_of(params: Sequence[Parameter], *, compression: bool) -> Needs:
    return Needs(
        device_count=len(params[0].devices),
        largest_elements=max(math.prod(param.shape) for param in params),
        sparse_weight=any(param.stype == "row_sparse" for param in params),
        sparse_grad=any(param.grad_stype == "row_sparse" for param in params),
        compression=compression,
    )


def refuse_conflicts(offer: Offer | None, needs: Needs, *, measures_norm: bool) -> None:
    if needs.compression and needs.sparse_grad:
        raise ArgumentError("Row-sparse gradients cannot be compressed.")
    if not measures_norm:
        return
    reasons = {
        "compression hides the gradients' size": needs.compression,
        "an asynchronous store never has the whole gradient": offer is not None and not offer.synchronous,
        "kvstore=None leaves each device with a gradient of its own": offer is None and needs.device_count > 1,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ArgumentError(f"max_grad_norm and skip_nonfinite cannot be honoured: {reason}.")
