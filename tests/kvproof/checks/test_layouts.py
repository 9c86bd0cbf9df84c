"""Layouts, and the judge on the parts that a 2 x 2 job of stages and tensor ranks might report."""

from dataclasses import replace

import numpy as np
import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.judges import judge
from kvproof.checks.judges.data import judge_peers
from kvproof.checks.legality import why_illegal
from kvproof.checks.registry import CHECKS, cells_of
from kvproof.guest import Layout, Part, features
from kvproof.guest.layout import formed
from kvproof.guest.protocol import observations
from kvproof.model.cell import WorldKey
from kvproof.model.history import History, Mishap, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.scenario import Play
from kvproof.model.scenario_json import parse_scenarios, scenarios_to_json
from kvproof.oracle.training import Model, Mutation

FEATURES = frozenset([*features.ASSUMED, *features.DECLARED, "trainer", "gradients", "load", "save"])
OFFER = Capabilities(features=FEATURES, process_per_device=True, axes={"pipeline": 2, "tensor": 2}, batch_multiple=4)
CONTEXT = CheckContext(OFFER, 4, 1)


@pytest.mark.parametrize(
    ("axes", "counts"),
    [
        ({"data": -1}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"tensor": -1}, [2, 3, 4, 5, 6, 7, 8]),
        ({"pipeline": 2}, [2]),
        ({"shard": -1, "tensor": 2}, [4, 6, 8]),
        ({"shard": -1, "tensor": 2, "pipeline": 2}, [8]),
    ],
)
def test_which_device_counts_form_a_layout(axes, counts):
    assert [formed(axes, n).devices for n in range(1, 9) if formed(axes, n)] == counts


def test_devices_share_a_batch_along_the_tensor_and_pipeline_axes():
    layout = Layout(pipeline=2, shard=2, tensor=2)
    assert [layout.replica(device) for device in range(8)] == [0, 0, 1, 1, 0, 0, 1, 1]
    assert (layout.group(5, "pipeline"), layout.group(5, "tensor"), layout.replicas) == ([1, 5], [4, 5], 2)


def share(arrays, device):
    """The first three layers are on stage 0. Matrices are split by rows, and vectors are copied."""
    held = {}
    for name, ball in arrays.items():
        whole, (stage, half) = ball.mid.astype(np.float32), divmod(device, 2)
        if (int(name[0]) > 2) == stage:
            first = half * len(whole) // 2
            block = whole[first : first + len(whole) // 2]
            held[name] = Part(block, [first, *[0] * (whole.ndim - 1)], whole.shape) if whole.ndim > 1 else whole
    return held


def history_of(play, mutation=None, spoil=lambda quantity, device, held: None):
    model, history = Model(play.scenario, OFFER, CONTEXT.layout, 1, {}, mutation or Mutation()), History()
    for step, window in enumerate(play.scenario.operations[0].windows):
        update = model.step(window, len(window))[0]
        model.go_on_from({name: each.mid.astype(np.float32) for name, each in update.weights.items()})
        for quantity, device in ((quantity, device) for quantity in ("weights", "gradients") for device in range(4)):
            spoil(quantity, device, held := share(getattr(update, quantity), device))
            history.observations[Place(0, step, device, observations.arrays(quantity))] = [held]
    return history


def judged(check="network.step", variant="momentum", **how):
    (play,) = CHECKS[check].plays(CONTEXT, [variant])
    return judge([play], [history_of(play, **how)], OFFER)


def test_parts_that_make_up_one_devices_result_pass():
    found = judged()
    assert isinstance(found, Pass) and found.compared["gradients"] and found.compared["weight changes"]


def test_copies_of_a_weight_may_leave_its_gradient_to_one_of_them_as_zero_does():
    found = judged(spoil=lambda quantity, device, held: (quantity, device) == ("gradients", 1) and held.pop("1.gain"))
    assert isinstance(found, Pass)


@pytest.mark.parametrize(("samples", "cause"), [([0, 1], None), ([1, 0], "batches-apart")])
def test_ranks_that_share_a_batch_must_read_the_same_one(samples, cause):
    history = History()
    for rank, batch in enumerate([(0, [0, 1]), (0, samples), (1, [2, 3]), (1, [2, 3])]):
        history.observations[Place(0, 0, rank, observations.served("served"))] = [observations.ServedBatch(0, *batch)]
    assert getattr(judge_peers(history, 0, 4, "served"), "cause", None) == cause


def changed(held, name, **changes):
    held[name] = replace(held[name], **changes)


def doubled_and_whole(part):
    return [replace(part, values=2 * part.values), part]


SPOILT = {
    "no gradient on a stage": (
        lambda quantity, device, held: quantity == "gradients" and device > 1 and held.clear(),
        ("no-gradient", "gradients of '3.experts', device 2 (stage 1, tensor rank 0)"),
    ),
    "no gradient on a shard": (
        lambda quantity, device, held: (quantity, device) == ("gradients", 3) and held.pop("5.head"),
        ("no-gradient", "gradients of '5.head', device 3 (stage 1, tensor rank 1)"),
    ),
    "a hole": (
        lambda quantity, device, held: (quantity, device) == ("weights", 3) and held.pop("5.head"),
        ("not-covered", "no device holds 16 of its elements, from element 16"),
    ),
    "a part outside": (
        lambda quantity, device, held: device == 3 and changed(held, "5.head", offsets=[5, 0]),
        ("not-covered", "does not fit shape (8, 4)"),
    ),
    "unequal parts on one device": (
        lambda quantity, device, held: device == 3 and held.update({"5.head": doubled_and_whole(held["5.head"])}),
        ("replicas-differ", "device 3 (stage 1, tensor rank 1) holds parts that differ"),
    ),
    "unequal copies": (
        lambda quantity, device, held: (quantity, device) == ("weights", 1) and held["1.gain"].__imul__(2),
        ("replicas-differ", "weights of '1.gain', device 1 (stage 0, tensor rank 1)"),
    ),
    "a wrong shard": (
        lambda quantity, device, held: (quantity, device) == ("gradients", 3) and held["5.head"].values.__imul__(2),
        ("wrong-gradient", "gradients of '5.head', device 3 (stage 1, tensor rank 1)"),
    ),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_failure_names_the_weight_and_its_device(name):
    spoil, (cause, words) = SPOILT[name]
    found = judged(spoil=spoil)
    assert found.cause == cause and words in found.message


def test_a_factor_is_named_by_its_axis():
    assert "the length of the pipeline axis" in judged(mutation=Mutation(factor=2)).pattern


def test_a_norm_of_one_devices_parts_is_recognised():
    (play,) = CHECKS["network.clipping"].plays(CONTEXT, ["untied"])
    held = {each.name: np.ones(each.start.shape) for each in play.scenario.parameters if int(each.name[0]) <= 2}
    for each in (each for each in held.values() if each.ndim > 1):
        each[len(each) // 2 :] = 0
    found = judged("network.clipping", "untied", mutation=Mutation(normed=held))
    assert found.pattern == "the clipped norm counted only what device 0 (stage 0, tensor rank 0) holds"


@pytest.mark.parametrize(("cause", "deliberate"), [("raised", True), ("raised", False), ("crashed", True)])
def test_uneven_sizes_may_be_refused_but_only_on_purpose(cause, deliberate):
    even, uneven = CHECKS["network.uneven"].plays(CONTEXT, ["hidden"])
    refusal = {Place(0, 0, 1, observations.REFUSAL): "ValueError: 9 rows"} if deliberate else {}
    found = judge([even, uneven], [history_of(even), History(refusal, [Mishap(cause, 1, 0, "9 rows")])], OFFER)
    assert isinstance(found, Pass) == (cause == "raised" and deliberate)


def test_every_scenario_of_a_layout_is_legal_and_can_be_stored():
    offer = replace(OFFER, tunings=["a"], loads=["flat"], sources={"flat": Capabilities(features=FEATURES)})
    cells = [cell for cell in cells_of(WorldKey("t", "k", 4, 1), offer) if cell.check.startswith("network.")]
    assert {cell.check for cell in cells} >= {"network.other_layout", "network.tunings", "network.uneven"}
    for cell in cells:
        plays = CHECKS[cell.check].plays(CheckContext(offer, 4, 1), cell.choices)
        assert why_illegal(plays, offer) == ""
        assert [parse_scenarios(scenarios_to_json(play), Play) for play in plays] == plays


def test_an_edited_scenario_is_refused_with_its_mistake():
    (play,) = CHECKS["network.step"].plays(CONTEXT, ["momentum"])
    scenario, layers = play.scenario, play.scenario.network.layers
    narrow = replace(scenario.parameters[1], start=replace(scenario.parameters[1].start, shape=(3,)))

    def edited(**changes):
        return why_illegal([replace(play, scenario=replace(scenario, **changes))], OFFER)

    assert "3 device(s) cannot form the layout 2 pipeline x 2 tensor" in why_illegal([replace(play, devices=3)], OFFER)
    assert "loads no checkpoints of 'other'" in why_illegal([replace(play, kvstore="other")], OFFER)
    assert "starts with its embedding" in edited(network=replace(scenario.network, layers=layers[1:]))
    assert "each parameter once" in edited(parameters=scenario.parameters[1:])
    assert "'1.gain' does not fit" in edited(parameters=(scenario.parameters[0], narrow, *scenario.parameters[2:]))
    assert "9 routes" in edited(network=replace(scenario.network, routes=9))
