"""Every check, and the invariants that they guard."""

from kvproof.checks.check import Check, Stage
from kvproof.checks.families import (
    aggregation,
    counts,
    data,
    defaults,
    equivalence,
    flags,
    init,
    metrics,
    protocol,
    replicas,
    resume,
)
from kvproof.model.cell import Cell, WorldKey
from kvproof.model.offer import Offer

INVARIANTS = {
    "A1": "Exact reduction",
    "A2": "Sparse equals dense",
    "A3": "Precision as declared",
    "A4": "Key identity",
    "A5": "No hidden aliasing",
    "B1": "Same step",
    "B2": "Same weighting",
    "B3": "Same under accumulation",
    "B4": "Same clipping",
    "B5": "Same treatment of special parameters",
    "C1": "Same start",
    "C2": "No drift",
    "D1": "One update per step",
    "D2": "Schedule position",
    "D3": "Skips are unanimous and complete",
    "E1": "Exactly once",
    "E2": "Fresh reads",
    "E3": "Matched and finite",
    "E4": "Initialise once, in any legal order",
    "F1": "Defaults agree",
    "F2": "Honoured or refused",
    "G1": "Resume equals continue",
    "G2": "Saving is a pure snapshot",
    "H1": "Each sample once",
    "H2": "Order as requested",
    "H3": "Reports are global",
}

_FAMILIES = (aggregation, equivalence, replicas, counts, init, protocol, flags, defaults, resume, data, metrics)
CHECKS = {each.id: each for family in _FAMILIES for each in vars(family).values() if isinstance(each, Check)}


def cells_of(world: WorldKey, offer: Offer) -> list[Cell]:
    stage = Stage(offer, world.devices, world.workers)
    return [Cell(world, check.id, choices) for check in CHECKS.values() for choices in check.variants(stage)]
