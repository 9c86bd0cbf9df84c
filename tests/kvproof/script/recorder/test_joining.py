"""Finding the ranks' rows in one device's tensor, and putting their draws in the same places."""

import collections
import dataclasses

import pytest
import torch
from torch.nn.functional import pad

from kvproof.guest.recorder.joining import arrangement_of, concatenated, joined_batches
from kvproof.guest.recorder.tensors import folded, replaced

JOINS = {
    "end to end": lambda a, b: torch.cat([a, b]),
    "two views": lambda a, b: torch.cat([a[:2], b[:2], a[2:], b[2:]]),
    "strided": lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    "reversed": lambda a, b: torch.cat([a, b]).flip(0),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_draws_follow_the_rows(join, dtype):
    torch.manual_seed(0)
    inputs, draws = list((100 * torch.randn(2, 4, 5)).to(dtype)), list(torch.rand(2, 4, 3, 7))
    found = arrangement_of(join(*inputs), inputs)
    found.fill(drawn := torch.zeros(8, 3, 7), draws)
    assert torch.equal(drawn, join(*draws))
    found.fill(folded_heads := torch.zeros(24, 7), [each.flatten(0, 1) for each in draws])
    assert torch.equal(folded_heads, drawn.flatten(0, 1))


@pytest.mark.parametrize("left", [False, True])
def test_padding_is_found_on_either_side_and_left_alone(left):
    short, long = torch.arange(1, 7).view(2, 3), torch.arange(11, 21).view(2, 5)
    found = arrangement_of(torch.cat([pad(short, (2, 0) if left else (0, 2)), long]), [short, long])
    found.fill(drawn := torch.zeros(4, 5), [torch.ones(2, 3), torch.ones(2, 5)])
    assert drawn[0].tolist() == ([0, 0, 1, 1, 1] if left else [1, 1, 1, 0, 0])


def test_the_batch_need_not_be_the_first_dimension():
    pieces = list(torch.randn(2, 7, 3, 4))
    assert arrangement_of(torch.cat(pieces, 1), pieces).order is None


@pytest.mark.parametrize("change", [lambda rows: rows + 0.01, lambda rows: rows[[0, 0, 2, 3]], lambda rows: rows[:3]])
def test_other_rows_have_no_arrangement(change):
    pieces = list(torch.randn(2, 2, 5))
    assert arrangement_of(change(torch.cat(pieces)), pieces) is None


def test_a_micro_batch_may_be_padded_further_but_other_rows_are_no_padding():
    piece = torch.randn(2, 3)
    assert arrangement_of(pad(piece, (0, 2)), [piece]) is not None
    assert arrangement_of(torch.cat([piece, torch.randn(2, 3)]), [piece]) is None


def test_one_other_token_is_no_rounding():
    tokens = torch.full((2, 512), 50_000)
    other = tokens.clone()
    other[0, 0] += 1
    assert arrangement_of(other, list(tokens.split(1))) is None


def test_pieces_of_unequal_width_are_not_concatenated():
    assert concatenated([torch.ones(2, 3), torch.ones(2, 4)], like=torch.ones(2, 3)) is None


def test_batches_are_joined_leaf_by_leaf():
    joined = joined_batches([{"x": (torch.tensor([n]),), "name": [str(n)]} for n in range(2)])
    assert (joined["x"][0].tolist(), joined["name"]) == ([0, 1], ["0", "1"])


def test_a_stand_in_goes_into_copies_of_the_scripts_containers():
    own, other = torch.zeros(2), torch.ones(4)
    holder = dataclasses.make_dataclass("Holder", ["x"], frozen=True)
    pair = collections.namedtuple("Pair", "a b")
    call = ([holder(own)], {"batch": collections.UserDict(x=own), "pair": pair(own, 3)})
    (held,), named = replaced(call, {id(own): other})
    assert held.x is named["batch"]["x"] is named["pair"].a is other
    assert call[0][0].x is call[1]["batch"]["x"] is own
    assert own.tolist() == [0, 0]


def test_a_sketch_is_linear_and_sees_every_element():
    first, second = torch.randn(2, 3, 1000, dtype=torch.float64)
    assert torch.allclose(folded(first + 2 * second), folded(first) + 2 * folded(second))
    assert all(folded(row).abs().sum() == 1 for row in torch.eye(200))
