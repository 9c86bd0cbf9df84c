"""Watching Python's and numpy's generators changes nothing that a script can see."""

import pickle
import random

import numpy

from kvproof.guest.recorder import generators
from kvproof.guest.recorder.forked import in_child


def draws():
    random.seed(1)
    numpy.random.seed(1)
    own = numpy.random.default_rng(1)
    values = [random.gauss(0, 1), random.Random(2).sample(range(9), 3), numpy.random.rand(), int(own.choice(9))]
    return [*values, numpy.random.RandomState(3).randint(9), pickle.loads(pickle.dumps(own)).random()]


def test_watched_generators_draw_the_same_numbers_and_keep_their_types():
    def watched():
        heard, older = [], numpy.random.default_rng()
        generators.watch(lambda name, identity, call: (heard.append([name, *identity()]), call())[1])
        values = [draws(), draws()]
        random.SystemRandom().uniform(0, 1)
        pickle.dumps([numpy.random.rand, numpy.random.default_rng, random.random])
        return {"values": values, "heard": heard, "fits": isinstance(older, numpy.random.Generator)}

    found = in_child(watched, deadline_s=60)
    assert found["values"] == [draws(), draws()]
    assert found["fits"]
    assert [name for name, *_ in found["heard"][:5]] == ["gauss", "sample", "rand", "choice", "randint"]
    assert found["heard"][:5] == found["heard"][5:]
