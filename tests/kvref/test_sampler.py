import itertools
import json

import pytest

from kvref import ShardSampler
from kvref.errors import ArgumentError, CheckpointError

ORDERS = [[3, 5, 4, 0, 2, 1], [0, 5, 1, 3, 2, 4], [1, 4, 0, 3, 2, 5]]


def shards(length, count, **options):
    return [ShardSampler(length, count, shard, **options) for shard in range(count)]


def dealt(samplers, most=None):
    """Give the samplers' next indices in the order in which they were dealt."""
    rounds = itertools.zip_longest(*(list(itertools.islice(sampler, most)) for sampler in samplers))
    return [index for one in rounds for index in one if index is not None]


@pytest.mark.parametrize("remainder", ["pad", "drop", "uneven"])
def test_the_shards_deal_out_the_order_of_a_single_one(remainder):
    for length, count in itertools.product(range(9), range(1, 6)):
        alone = ShardSampler(length, shuffle=True, seed=3)
        samplers = shards(length, count, shuffle=True, seed=3, remainder=remainder)
        size = {"pad": -(-length // count) * count, "drop": length // count * count, "uneven": length}[remainder]
        for epoch in range(2):
            order = list(alone)
            assert sorted(order) == list(range(length))
            assert {sampler.epoch for sampler in samplers} == {epoch}
            assert sum(map(len, samplers)) == size
            assert sum(sampler.num_padded for sampler in samplers) == max(0, size - length)
            assert dealt(samplers) == (order * count)[:size]


def test_the_order_depends_on_seed_and_epoch_and_is_the_same_in_every_release():
    sampler = ShardSampler(6, shuffle=True)
    assert [list(sampler), list(sampler), list(ShardSampler(6, shuffle=True, seed=1))] == ORDERS
    sampler.set_epoch(0)
    assert list(sampler) == ORDERS[0]


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (2, 3), (3, 3)])
def test_a_saved_position_goes_on_with_any_number_of_shards(before, after):
    options = {"shuffle": True, "remainder": "uneven"}
    alone, first, second = ShardSampler(17, **options), shards(17, before, **options), shards(17, after, **options)
    seen = dealt(first) + dealt(first, 2)
    state = json.loads(json.dumps(first[0].state_dict()))
    for sampler in second:
        sampler.load_state_dict(state)
        sampler.set_epoch(1)
    assert seen + dealt(second) + dealt(second) == [*alone, *alone, *alone]


def test_a_position_of_format_1_loads_and_one_that_does_not_fit_changes_nothing():
    state = {"format": 1, "length": 5, "shuffle": False, "seed": 0, "epoch": 2, "seen": 3}
    sampler = ShardSampler(5)
    sampler.load_state_dict(state)
    for change in {"format": 2}, {"length": 6}, {"seed": 1}, {"epoch": 7, "seen": 9}, {"epoch": None}:
        with pytest.raises(CheckpointError):
            sampler.load_state_dict(state | change)
    assert (sampler.state_dict(), list(sampler)) == (state, [3, 4])


@pytest.mark.parametrize("wrong", [{"length": -1}, {"num_shards": 0}, {"shard": 2}, {"seed": -1}, {"remainder": "x"}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        ShardSampler(**{"length": 5, "num_shards": 2} | wrong)
