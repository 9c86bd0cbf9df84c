"""Planted faults: bugs from public reports, as patches to kvref or to the loop that its driver runs.

A module's `plant` functions run in the target's processes. Importing this package imports neither kvref nor a driver.
"""

from __future__ import annotations

from kvproof.guest.faults import (
    accumulation,
    aggregation,
    configuration,
    counting,
    data,
    equivalence,
    gradient_aggregation,
    original_bugs,
    protocol,
    saving,
)
from kvproof.guest.faults.fault import FIRED_VARIABLE, Fault

__all__ = ["FIRED_VARIABLE", "Fault", "catalogue", "plant"]

_MODULES = (
    *(original_bugs, aggregation, gradient_aggregation, equivalence, accumulation),
    *(counting, protocol, configuration, saving, data),
)


def catalogue() -> dict[str, Fault]:
    return {each.name: each for module in _MODULES for each in vars(module).values() if isinstance(each, Fault)}


def plant(name: str) -> None:
    """Patch this process, for the rest of its life."""
    catalogue()[name].plant()
