"""Stock scenarios of prompts and answers: who gets them, what they hold, and what a file may not hold."""

from dataclasses import replace

import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.legality import why_illegal
from kvproof.checks.needs import reason_to_skip
from kvproof.checks.stock_plan import stock_scenario, stock_variants
from kvproof.guest.protocol.scenarios import Row, StockScenario
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play, ScenarioFile
from kvproof.model.scenario_json import parse_scenarios, scenarios_to_json

MODELS = {"answers": "completion", "pairs": "preference", "groups": "rewarded"}
OFFER = Capabilities(architectures=MODELS, features=frozenset({"stock", "accumulation"}))
USUAL = ("classifier", "classifier-accumulated", "causal", "causal-accumulated", "causal-padded")


def scenario(variant, devices):
    return stock_scenario(CheckContext(OFFER, devices, 1), variant, "gradients")


def asked(rows):
    return sum(row.end - row.first for row in rows)


def test_a_variant_exists_only_where_the_driver_declares_its_model():
    def variants(**declared):
        return stock_variants(CheckContext(Capabilities(**declared), 2, 1))

    assert variants() == USUAL
    assert variants(architectures={"other": "causal"}) == (*USUAL, "other")
    assert variants(architectures={"pairs": "preference"}) == (*USUAL, "pairs", "pairs-accumulated", "pairs-balanced")
    assert variants(lacks={"stock_classifier": "it has none"}) == USUAL[2:]


def test_a_file_is_skipped_by_a_driver_that_lacks_its_model():
    other = replace(OFFER, architectures={"pairs": "causal"}, lacks={"stock_classifier": "it has none"})
    assert reason_to_skip(scenario("pairs", 1), OFFER, 1) == ""
    assert reason_to_skip(scenario("pairs", 1), other, 1) == "the driver has no preference architecture 'pairs'"
    assert reason_to_skip(scenario("classifier", 1), other, 1) == "it has none"


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
@pytest.mark.parametrize("name", MODELS)
def test_batches_hold_unequal_numbers_of_tokens_unless_they_are_balanced(name, devices):
    (single,), accumulated = scenario(name, devices).rows, scenario(f"{name}-accumulated", devices).rows
    assert len({asked(batch) for batch in single}) == devices
    assert len({sum(map(asked, batches)) for batches in accumulated}) == len(accumulated) > 1
    balanced = [batch for batches in scenario(f"{name}-balanced", devices).rows for batch in batches]
    assert len(balanced) > devices and len({asked(batch) for batch in balanced}) == 1
    assert all(len({asked([row]) for row in batch}) == len(batch) > 1 for batch in balanced)


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_each_micro_batch_is_a_group_whose_advantages_do_not_cancel_over_its_tokens(devices):
    groups = [[row for batch in batches for row in batch] for batches in scenario("groups-accumulated", devices).rows]
    assert len({row.tokens[: row.first] for group in groups for row in group}) == len(groups)
    for group in groups:
        mean = sum(row.reward for row in group) / len(group)
        terms = [(row.reward - mean) * asked([row]) for row in group]
        assert sum(terms) > sum(map(abs, terms)) / 4


@pytest.mark.parametrize("name", MODELS)
def test_a_scenario_is_legal_and_survives_its_file(name):
    plays = (Play(2, 1, scenario(f"{name}-accumulated", 2)),)
    file = ScenarioFile(target="any", kvstore="any", check="equivalence.stock", plays=plays)
    read = parse_scenarios(scenarios_to_json(file), ScenarioFile)
    assert read == file
    assert why_illegal(read.plays, OFFER) == ""


ROW = Row((1, 2, 3), first=1, end=3, rejected=(4,))


@pytest.mark.parametrize(
    ("model", "architecture", "rows", "complaint"),
    [
        ("completion", "", [ROW], "needs an `architecture`"),
        ("completion", "answers", [], "each batch needs a row"),
        ("completion", "answers", [replace(ROW, first=0)], "a prompt and an answer"),
        ("completion", "answers", [replace(ROW, end=4)], "a prompt and an answer"),
        ("preference", "pairs", [replace(ROW, rejected=())], "needs a `rejected` answer"),
        ("preference", "pairs", [replace(ROW, rejected=(32,))], "outside the vocabulary"),
        ("rewarded", "groups", [ROW], "several rows"),
        ("rewarded", "groups", [ROW, replace(ROW, first=2)], "one prompt"),
    ],
)
def test_rows_that_do_not_fit_their_model_are_refused(model, architecture, rows, complaint):
    play = Play(1, 1, StockScenario(model, ((tuple(rows),),), architecture=architecture))
    assert complaint in why_illegal([play], OFFER)
