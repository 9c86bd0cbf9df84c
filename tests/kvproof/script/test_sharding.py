"""Shards are put together by global index, and a layout is found from what the ranks hold and exchange."""

import numpy as np
import pytest

from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.guest.protocol.events import Backward, Collective, Forward, Update
from kvproof.guest.protocol.shards import Holding, Holdings, Shard, ShardSeen, tagged
from kvproof.script.judges import replicas
from kvproof.script.recording import Trace
from kvproof.script.sharding import layouts
from kvproof.script.sharding.assembly import assembled
from kvproof.script.sharding.survey import NotUnderstood
from kvproof.script.trial import Trial

from .recordings import verdict

LOW, HIGH = Shard([8], [(0, 4)]), Shard([8], [(4, 8)])


def trace_of(*events):
    trace = Trace()
    for event in events:
        trace.add(event)
    return trace


def holder(shard, value):
    sketches = {"w": tagged(np.full(8, float(value)).tobytes(), 0)}
    return trace_of(ShardSeen(0, shard), Update(weights=sketches, gradient=sketches))


def wholes(*ranks):
    return [np.frombuffer(rank.steps[0].weights["w"])[0] for rank in assembled(list(ranks), lends=False)]


def test_each_shard_counts_once_and_each_summand_too():
    assert wholes(holder(LOW, 1), holder(HIGH, 2), holder(LOW, 1), holder(HIGH, 2)) == [3] * 4
    assert wholes(*(holder(Shard([8], [(0, 8)], summand, 2), 1) for summand in (0, 1))) == [2, 2]


def test_ranks_that_differ_in_a_shard_that_both_hold_have_parted():
    ranks = assembled([holder(LOW, 1), holder(HIGH, 2), holder(LOW, 1), holder(HIGH, 5)], lends=False)
    assert replicas.split(0, [rank.steps[0].weights for rank in ranks]).names == ["w"]


@pytest.mark.parametrize("other", [LOW, Shard([8], [(5, 8)]), Shard([8], [(3, 8)])])
def test_shards_that_leave_a_gap_or_overlap_are_an_error(other):
    trial = Trial(steps=1, baseline=Trace(), ranks=assembled([holder(LOW, 1), holder(other, 2)], lends=False))
    assert verdict("protocol.completion", trial) == ("error", "out-of-scope")


def weight(name, rows):
    """Make a matrix of which each row has a hash of its own."""
    slices = [np.array(rows, np.int64).tobytes(), (np.arange(3) + 1000 * sum(rows)).tobytes()]
    return Holding(name, [len(rows), 3], known_as=name, content=sum(rows), slices=slices)


def process(weights, *collectives, data=1, shape=(4, 8), loss=None):
    call = Forward("train.py:9", samples=shape[0], shape=list(shape), content=data)
    sketches = {each.name: np.full(8, float(each.content)).tobytes() for each in weights}
    return trace_of(*collectives, call, Backward(loss=loss), Holdings(weights), Update(weights=sketches))


def exchange(name, group, **fields):
    return Collective(name, "train.py:5", group, **{"inside": "forward", "shape": [4, 3], "dtype": "float32"} | fields)


def splits(whole, ranks):
    return layouts.splits(Trial(steps=1, baseline=process(whole), ranks=ranks))


def test_values_show_how_a_fused_weight_is_cut_and_over_which_group():
    parts = [[11, 13], [11, 13], [12, 14], [12, 14]]
    ranks = [
        process([weight("w", rows)], exchange("allreduce", [rank % 2, rank % 2 + 2]), data=1 + rank % 2)
        for rank, rows in enumerate(parts)
    ]
    [split] = splits([weight("w", [11, 12, 13, 14])], ranks)
    assert (str(split.layout), split.readers, split.is_guess) == ("2 tensor x 2 data", [0, 1], False)
    assert [places["w"].shard.runs[0] for places in split.places[1:3]] == [(0, 1, 2, 3), (1, 2, 3, 4)]


LAYERS = [weight(f"layers.{at}.w", [10 * at + 1, 10 * at + 2]) for at in range(4)]


@pytest.mark.parametrize(
    ("starts", "link", "layout", "names"),
    [
        ([[0, 1], [2, 3]], "send", "2 pipeline", [["2", "3"]]),
        ([[0, 2], [1, 3]], "alltoall_base", "2 expert", [["1", "3"]]),
        ([[5, 6], [7, 8]], "send", "2 pipeline", [["2", "3"]]),
        ([[5, 6], [7, 8]], "alltoall_base", "2 expert", [["2", "3"], ["1", "3"]]),
    ],
)
def test_layers_are_placed_by_their_values_or_else_by_each_usual_guess(starts, link, layout, names):
    ranks = []
    for rank, own in enumerate(starts):
        held = [weight(f"layers.{at}.w", [10 * start + 1, 10 * start + 2]) for at, start in enumerate(own)]
        fields = {"peer": 1 - rank, "inside": ""} if link == "send" else {}
        ranks.append(process(held, exchange(link, [0, 1], **fields), data=1 + rank))
    found = splits(LAYERS, ranks)
    assert {(str(each.layout), each.is_guess) for each in found} == {(layout, starts[0][0] > 3)}
    assert [[place.name.split(".")[1] for place in each.places[1].values()] for each in found] == names


@pytest.mark.parametrize(("shape", "layout"), [((4, 4), "2 context"), ((2, 8), "2 data")])
def test_ranks_that_cut_each_sample_share_a_batch_and_those_that_cut_the_batch_do_not(shape, layout):
    ranks = [process(LAYERS, exchange("allgather", [0, 1]), data=1 + rank, shape=shape) for rank in (0, 1)]
    assert [str(each.layout) for each in splits(LAYERS, ranks)] == [layout]


def test_a_batch_that_comes_second_is_not_a_stretch_of_a_sequence():
    events = LoaderBatch("train.py:7", size=4), exchange("allreduce", [0, 1])
    ranks = [process(LAYERS, *events, data=1 + rank, shape=(6, 4)) for rank in (0, 1)]
    [split] = layouts.splits(Trial(steps=1, baseline=process(LAYERS, shape=(6, 8)), ranks=ranks))
    assert str(split.layout) == "2 data"


@pytest.mark.parametrize(
    ("name", "fields", "losses", "layout"),
    [
        ("send", {"inside": ""}, [None, 1.0], "2 pipeline"),
        ("send", {"inside": ""}, [1.0, 2.0], "2 data"),
        ("allgather", {"shape": [4, 8, 3]}, [1.0, 2.0], "2 context"),
        ("allgather", {}, [1.0, 2.0], "2 data"),
    ],
)
def test_replicas_that_refuse_one_device_may_pass_features_round_for_their_losses(name, fields, losses, layout):
    links = [exchange(name, [0, 1], peer=1 - rank if name == "send" else None, **fields) for rank in (0, 1)]
    ranks = [process(LAYERS, links[rank], data=1 + rank, loss=losses[rank]) for rank in (0, 1)]
    assert [str(each.layout) for each in layouts.splits(Trial(steps=1, baseline=Trace(), ranks=ranks))] == [layout]


def test_shards_that_do_not_add_up_are_named():
    ranks = [process([weight("w", rows)], exchange("allreduce", [0, 1])) for rows in ([1, 2], [3, 4])]
    with pytest.raises(NotUnderstood, match="no group of ranks holds all of w"):
        splits([weight("w", [1, 2, 3, 4, 5])], ranks)
