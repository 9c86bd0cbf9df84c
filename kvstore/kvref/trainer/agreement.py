"""What workers settle among themselves before anything changes, so that all act or all refuse."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from kvref.errors import ArgumentError, StaleGradientError
from kvref.parameter import Parameter
from kvref.store import KVStore

CALL = "the call"
"""Among the options of a census, the name of the Trainer's method."""


def gather(store: KVStore | None, verb: str, message: Any) -> list[Any]:
    """Give every worker's JSON message, in rank order. Without a store there is only our own."""
    if store is None or store.num_workers == 1:
        return [message]
    return store._gather(verb, message)


def require_same(options_by_rank: Sequence[Mapping[str, Any]]) -> None:
    first = options_by_rank[0]
    for rank, options in enumerate(options_by_rank):
        for name, value in options.items():
            if value != first.get(name):
                raise ArgumentError(
                    f"Workers must agree on {name}: rank 0 has {first.get(name)}, and rank {rank} has {value}."
                )


@dataclasses.dataclass(frozen=True)
class Census:
    """Which parameters have gradients, over all replicas."""

    active: list[Parameter]
    """Those with a fresh gradient on at least one replica."""
    missing: list[str]
    """A description of each place that lacks one."""

    def require_complete(self) -> None:
        if self.missing:
            more = f" and {len(self.missing) - 3} more" if len(self.missing) > 3 else ""
            raise StaleGradientError(
                f"No gradient was set since the last step for {'; '.join(self.missing[:3])}{more}. "
                "Call set_grad, or pass ignore_stale_grad=True if that is intended."
            )


def take_census(store: KVStore | None, params: Sequence[Parameter], options: Mapping[str, Any]) -> Census:
    """Learn which replicas have gradients, and refuse options on which the workers differ."""
    own = [sum(map(param._has_fresh_grad, param.devices)) for param in params]
    reports = gather(store, options[CALL], {"options": options, "fresh": own, "devices": len(params[0].devices)})
    require_same([report["options"] for report in reports])
    active, missing = [], []
    for place, param in enumerate(params):
        if param.grad_req == "null":
            continue
        if any(report["fresh"][place] for report in reports):
            active.append(param)
        for rank, report in enumerate(reports):
            if lacking := report["devices"] - report["fresh"][place]:
                worker = f" of rank {rank}" if len(reports) > 1 else ""
                missing.append(f"{param.name!r} on {lacking} of {report['devices']} devices{worker}")
    return Census(active, missing)
