"""The fast path for large sums gives the bits of a plain loop."""

import functools

import numpy as np
import pytest

import kvref
from kvref import blocked, dtypes

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.fixture
def runs(monkeypatch):
    """Note the number of keys in each run of the fast path."""
    noted, run = [], blocked.run
    monkeypatch.setattr(blocked, "run", lambda jobs, *rest: (noted.append(len(jobs)), run(jobs, *rest)))
    return noted


@pytest.mark.parametrize(
    ("dtype", "count", "size", "limit_mb"),
    [
        ("float32", 4, 2**20 + 3, 512),
        ("float32", 1, 2**15, 512),
        ("float64", 3, 2**15 + 1, 0.01),
        ("float16", 4, 2**18 + 1, 512),
        ("bfloat16", 3, 2**15 + 1, 0.01),
        ("int8", 2, 2**15 + 1, 0.01),
    ],
)
def test_a_large_sum_in_place_has_the_bits_of_a_loop_in_device_order(runs, dtype, count, size, limit_mb):
    dtype, random = dtypes.named(dtype), np.random.RandomState(0)
    terms = [(random.standard_normal(size) * 10).astype(dtype) for _ in range(count)]
    due = functools.reduce(np.add, [term.astype(dtypes.widened(dtype)) for term in terms]).astype(dtype)
    values = [kvref.array(term, device) for term, device in zip(terms, kvref.devices(count), strict=True)]
    small = [np.ones(2), np.ones(2)]
    with kvref.create("local", settings={"workspace_limit_mb": limit_mb}) as store:
        store.init([0, 1], [terms[0], small[0]])
        store.pushpull([0, 1], [values, small])
        store.pull(0, out=terms[0])
        assert 0 < store._workspace.peak_bytes <= store._workspace.limit_bytes
    assert runs == [1]
    assert {kvref.to_numpy(each).tobytes() for each in (*values, terms[0])} == {due.tobytes()}
    assert small[1].tolist() == [2, 2]


def test_outputs_that_overlap_other_inputs_get_the_plain_result(runs):
    size = 2**19
    memory = np.arange(size + 1, dtype="float32")
    ones, twos = np.ones(size, "float32"), np.full(size, 2, "float32")
    with kvref.create("local") as store:
        store.init([0, 1], [ones, ones])
        store.pushpull(0, [memory[:-1], ones], out=memory[1:])
        assert np.array_equal(memory, np.arange(size + 1))
        store.pushpull([0, 1], [ones, twos], out=[twos, ones])
    assert (set(ones), set(twos), runs) == ({2}, {1}, [])
