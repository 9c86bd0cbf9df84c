"""Where a Trainer updates: MXNet's `update_on_kvstore` table as one pure function."""

import dataclasses

from kvref.errors import ArgumentError

# With the name "local", MXNet leaves a parameter larger than this to the devices.
_LARGE_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class Offer:
    """What the Trainer's `kvstore` argument can do."""

    given_as_name: bool
    distributed: bool = False
    synchronous: bool = True
    updates_on_host: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What the parameters and the options ask for."""

    device_count: int
    largest_elements: int = 0
    sparse_weight: bool = False
    sparse_grad: bool = False
    compression: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    uses_store: bool
    update_on_kvstore: bool


def resolve(offer: Offer | None, needs: Needs, requested: bool | None, *, default: bool = True) -> Plan:
    """Honour `requested`, or refuse it with the reason. `default` applies where nothing else decides."""
    if offer is None:
        if requested or needs.sparse_weight or needs.compression:
            raise ArgumentError("update_on_kvstore=True, row-sparse weights and compression need a kvstore, not None.")
        return Plan(uses_store=False, update_on_kvstore=False)
    reason = _why_the_store_must_update(offer, needs)
    if reason and requested is False:
        raise ArgumentError(f"update_on_kvstore=False cannot be honoured: {reason}.")
    if reason or requested:
        return Plan(uses_store=True, update_on_kvstore=True)
    if offer.given_as_name and needs.device_count == 1 and not offer.distributed and not needs.compression:
        return Plan(uses_store=False, update_on_kvstore=False)
    too_large = offer.given_as_name and offer.updates_on_host and needs.largest_elements > _LARGE_ELEMENTS
    suits_store = not needs.sparse_grad and not too_large
    return Plan(uses_store=True, update_on_kvstore=requested is None and suits_store and default)


def _why_the_store_must_update(offer: Offer, needs: Needs) -> str | None:
    if needs.sparse_weight:
        return "a row-sparse weight lives in the store"
    if not offer.synchronous:
        return "an asynchronous store never has a whole sum to hand back"
    if needs.sparse_grad and offer.distributed:
        return "a worker does not know which rows the others' row-sparse gradients hold"
    return None
