import types

import pytest
import torch

from kvproof.guest.protocol.shards import Shard, untagged
from kvproof.guest.recorder import shards
from kvproof.guest.recorder.tensors import folded

WHOLE = torch.randn(7, 30, generator=torch.Generator().manual_seed(0))
CUTS = {
    "rows, the last with padding": [Shard((7, 30), [(0, 4), (0, 30)]), Shard((7, 30), [(4, 8), (0, 30)])],
    "fused columns": [Shard((7, 30), [(0, 7), (0, 5, 10, 25)]), Shard((7, 30), [(0, 7), (5, 10, 25, 30)])],
    "flat": [Shard((210,), [(0, 101)]), Shard((210,), [(101, 210)]), Shard((210,), [()])],
}


@pytest.fixture(params=CUTS)
def parts(request, monkeypatch):
    padded, found = torch.cat([WHOLE, torch.ones(1, 30)]), {}
    for shard in CUTS[request.param]:
        rows, *columns = shards.indices(shard)
        found[padded[rows][:, columns[0]] if columns else WHOLE.flatten()[rows]] = shard
    monkeypatch.setattr(shards, "finders", [found.get])
    return found


def test_the_sketches_of_shards_add_up_to_that_of_the_whole(parts):
    sketches = [torch.frombuffer(bytearray(untagged(shards.sketch(each))[0]), dtype=torch.float64) for each in parts]
    assert torch.allclose(sum(sketches), folded(WHOLE))


@pytest.mark.parametrize("target", [torch.zeros(7, 30), torch.zeros(30, 7).T], ids=["dense", "transposed"])
def test_shards_are_written_where_they_lie(parts, target):
    target.zero_()
    for part, shard in parts.items():
        assert shards.fits(part, shard, target)
        shards.write(target, part, shard, target)
    assert torch.equal(target, WHOLE)


def test_a_direction_is_one_whose_product_the_sketch_gives():
    signs = torch.tensor([1.0, -1.0]).repeat(32).double()
    assert torch.allclose(shards.direction(WHOLE, signs) @ WHOLE.flatten().double(), signs @ folded(WHOLE))


class Placement(types.SimpleNamespace):
    __hash__ = object.__hash__

    def is_partial(self):
        return False


def test_fsdp_cuts_its_shard_from_the_tensor_parallel_one():
    outer, inner = Placement(dim=0, split_factor=2), Placement(dim=0)
    runs = [shards._on_mesh((10,), ((outer, 2, a), (inner, 2, b)), None)[0].runs for a in (0, 1) for b in (0, 1)]
    assert runs == [((0, 3),), ((5, 8),), ((3, 5),), ((8, 10),)]
