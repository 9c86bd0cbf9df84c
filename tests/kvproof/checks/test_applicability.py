from itertools import combinations

from kvproof.checks.applicability import Applicability
from kvproof.checks.check import CheckContext
from kvproof.checks.needs import reason_to_skip
from kvproof.checks.registry import CHECKS, cells_of
from kvproof.guest import Unobservable, features
from kvproof.model.cell import WorldKey
from kvproof.model.offer import Capabilities

ALL = {*features.ASSUMED, *features.DECLARED, *features.PARTS, *features.STORE_METHODS, *features.TRAINER_METHODS}
LACKS = [*combinations(features.PARTS, 2), ("long_lists", "dtype_refusals", "set_optimizer", "tied", "fit")]


def why_skipped(cell, offer):
    try:
        plays = CHECKS[cell.check].plays(CheckContext(offer, cell.world.devices, 1), cell.choices)
    except Unobservable as reason:
        return str(reason)
    return next(filter(None, (reason_to_skip(play.scenario, offer, play.devices) for play in plays)), "")


def test_one_memory_serves_kvstores_with_other_parts_and_drops_just_what_a_lasting_lack_skips():
    applies = Applicability().applies
    for lacks in LACKS:
        offer = Capabilities(
            features=frozenset(ALL - set(lacks)), lacks=dict.fromkeys(lacks, "never"), lasting_lacks=lacks
        )
        cells = [cell for devices in (1, 3) for cell in cells_of(WorldKey("t", "k", devices, 1), offer)]
        reasons = {cell.id: why_skipped(cell, offer) for cell in cells}
        dropped = {cell.id for cell in cells if not applies(cell, offer)}
        assert dropped
        assert {name for name, why in reasons.items() if why == "never"} <= dropped
        assert [name for name in dropped if not reasons[name]] == []
