"""Scenarios as drivers receive them, and as files hold them."""

import copy
import json
import pickle
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from kvproof.guest.protocol import lift, lower
from kvproof.guest.protocol.operations import ArraySpec, Optimizer, Schedule
from kvproof.guest.protocol.play import PlayScenario
from kvproof.guest.protocol.scenarios import Row, StockScenario
from kvproof.guest.protocol.training_scenario import Parameter
from kvproof.model.scenario import Play, ScenarioFile, load_scenario_file
from kvproof.model.scenario_json import parse_scenarios, scenarios_to_json

FIELD = r'"\w+": '
RELEASED = sorted((Path(__file__).parents[2] / "release" / "format-1" / "scenarios").glob("*.json"))


def received(message):
    return json.loads(json.dumps(PlayScenario(message, ""), default=lower), object_hook=lift).scenario


@pytest.mark.parametrize("moved", [lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_driver_reads_an_optimizer_by_attribute_or_by_item(moved):
    optimizer = moved(received(Optimizer("sgd", {"learning_rate": 0.5}, Schedule("linear"))))
    assert (optimizer.name, optimizer["name"], optimizer.get("name")) == ("sgd", "sgd", "sgd")
    assert (optimizer.options.learning_rate, optimizer["options"]["learning_rate"]) == (0.5, 0.5)
    assert {**optimizer.schedule} == {"form": "linear", "base": None, "factor": 0.5, "every": 1, "length": 16}
    assert getattr(optimizer.options, "momentum", None) is None
    assert "schedule" in optimizer and "items" not in optimizer
    with pytest.raises(KeyError):
        optimizer["momentum"]


def test_a_driver_can_send_an_optimizer_to_its_server_as_json():
    optimizer = received(Optimizer("sgd", {"learning_rate": 0.5}))
    assert json.dumps(optimizer) == '{"name": "sgd", "options": {"learning_rate": 0.5}, "schedule": null}'


def test_a_driver_gets_lists_and_every_default():
    parameter, stock = received([Parameter("w", ArraySpec((2, 3))), StockScenario("causal", (((Row((1, 2)),),),))])
    assert (parameter["start"]["shape"], parameter.targets, parameter["lr_mult"]) == ([2, 3], [8, 23], 1.0)
    assert (stock["kind"], stock["rows"][0][0][0]["tokens"], stock.vocabulary) == ("stock", [1, 2], 32)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_file_is_written_back_with_no_field_added(path):
    file = load_scenario_file(path)
    text = scenarios_to_json(file)
    assert parse_scenarios(text, ScenarioFile) == file
    released = [json.dumps(play) for play in json.loads(path.read_text())["plays"]]
    for written, play in zip(json.loads(text)["plays"], released, strict=True):
        assert Counter(re.findall(FIELD, json.dumps(written))) <= Counter(re.findall(FIELD, play))


@pytest.mark.parametrize(
    ("operation", "complaint"),
    [
        ({"op": "read", "bufer": "a"}, "unknown field `bufer`"),
        ({"op": "train", "windows": []}, "Invalid value 'train'"),
        ({"buffer": "a"}, "missing required field `op`"),
        ({"op": "die", "rank": -1}, "Expected `int` >= 0"),
        ({"op": "delay", "rank": 0, "duration_s": 6}, "Expected `float` <= 5"),
        ({"op": "create", "buffer": "a", "recipe": {"shape": [0]}}, "Expected `int` >= 1"),
        ({"op": "create", "buffer": "a", "recipe": {"shape": [1], "dtype": "int8"}}, "Invalid enum value 'int8'"),
        ({"op": "create", "buffer": "a", "recipe": {"shape": [2], "rows": [2]}}, "row 2 lies outside shape"),
    ],
)
def test_a_mistake_in_a_file_is_refused_with_its_place(operation, complaint):
    text = json.dumps({"devices": 1, "workers": 1, "scenario": {"kind": "store", "ranks": [[operation]]}})
    with pytest.raises(msgspec.ValidationError, match=complaint) as refusal:
        parse_scenarios(text, Play)
    assert "$.scenario.ranks[0][0]" in str(refusal.value)
