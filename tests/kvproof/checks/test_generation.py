"""Generated scenarios are legal, and use only what a target offers, whatever that is."""

import hypothesis
import pytest
from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.families.aggregation import lengths
from kvproof.checks.generation import kinds_of, plays
from kvproof.checks.legality import why_illegal
from kvproof.checks.needs import reason_to_skip
from kvproof.guest import features
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play
from kvproof.model.scenario_json import parse_scenarios, scenarios_to_json

EVERYTHING = frozenset(
    [*features.STORE_METHODS, *features.TRAINER_METHODS, *features.ASSUMED, *features.DECLARED, *features.PARTS]
)
OFFERS = {
    "everything": Capabilities(features=EVERYTHING, distributed=True, tunings=("small-buckets",)),
    "asynchronous": Capabilities(features=EVERYTHING, distributed=True, asynchronous=True),
    "a process for each device": Capabilities(features=EVERYTHING - {"long_lists"}, process_per_device=True),
    "next to nothing": Capabilities(features=frozenset(["store", "trainer", "str_keys", "sgd", "separate_parameters"])),
}


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in OFFERS for kind in kinds_of(OFFERS[name])])
@hypothesis.settings(
    max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(data=st.data())
def test_a_generated_scenario_can_be_played_and_saved(name, kind, data):
    offer = OFFERS[name]
    play = data.draw(plays(kind, [CheckContext(offer, devices, 1 + offer.distributed) for devices in (1, 3)]))
    assert why_illegal([play], offer) == ""
    assert reason_to_skip(play.scenario, offer, offer.processes(play.devices, play.workers)[1]) == ""
    assert parse_scenarios(scenarios_to_json(play), Play) == play


@pytest.mark.parametrize(("devices", "skipped"), [(2, False), (4, True)])
def test_a_push_from_some_of_the_devices_needs_a_store_that_takes_one(devices, skipped):
    offer = Capabilities(features=EVERYTHING - {"short_lists"})
    scenario = lengths.builder(CheckContext(offer, devices, 1))
    assert ("several of the devices" in reason_to_skip(scenario, offer, devices)) == skipped
