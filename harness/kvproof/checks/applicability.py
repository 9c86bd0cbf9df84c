"""Tells a cell that can never have a meaning on its kvstore from one that is only skipped here, or for now."""

from dataclasses import replace

from kvproof.checks.check import CheckContext
from kvproof.checks.needs import features_needed
from kvproof.checks.registry import CHECKS
from kvproof.guest import features
from kvproof.guest.contract import Unobservable
from kvproof.model.cell import Cell
from kvproof.model.offer import Capabilities

_PARTS = frozenset(features.PARTS)


def _needs(cell: Cell, offer: Capabilities) -> set[str]:
    """Return the features that a cell's scenarios need of its own kvstore. Raises `Unobservable` if it has none."""
    context = CheckContext(offer, cell.world.devices, cell.world.workers)
    return {
        feature
        for play in CHECKS[cell.check].plays(context, cell.choices)
        if not play.kvstore
        for feature in features_needed(play.scenario, offer.processes(play.devices, play.workers)[1])
    }


class Applicability:
    """Remembers which part each variant plays on, since that holds in every world and its scenarios can be large."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, tuple[str, ...], frozenset[str]], set[str]] = {}

    def _parts_needed(self, cell: Cell, offer: Capabilities) -> set[str]:
        key = cell.check, cell.choices, offer.features & _PARTS
        if key not in self._parts:  # with every feature, so that the check does not give up before it shows its part
            self._parts[key] = _needs(cell, replace(offer, features=offer.features.union(features.DECLARED))) & _PARTS
        return self._parts[key]

    def applies(self, cell: Cell, offer: Capabilities) -> bool:
        """Say whether a cell needs nothing that its kvstore lacks for good. It may still be skipped."""
        lasting = set(offer.lasting_lacks)
        try:
            if lasting & _PARTS and lasting & self._parts_needed(cell, offer):
                return False
            return lasting <= _PARTS or lasting.isdisjoint(_needs(cell, offer))
        except Unobservable as reason:
            return all(offer.lacks.get(feature) != str(reason) for feature in lasting)
