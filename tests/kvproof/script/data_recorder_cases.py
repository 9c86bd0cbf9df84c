"""Unit tests of the recorder's parts for loaders and schedules. test_data_recorder.py runs them beside torch."""

import itertools
import math
import random
import unittest

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset

from kvproof.guest.protocol.script import Plan
from kvproof.guest.recorder.epoch_listing import describe
from kvproof.guest.recorder.loader_pass import LoaderPass
from kvproof.guest.recorder.schedules import forecast

PLAN = Plan(
    name="ranks",
    role="rank",
    folder="",
    log="",
    script="",
    module="",
    arguments=[],
    steps=5,
    seed=0,
    cpu=True,
    listing_s=60,
)


class Forecasts(unittest.TestCase):
    def setUp(self):
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        self.optimizer.step()

    def test_a_chain_goes_on_as_the_real_one_then_does(self):
        parts = [lr_scheduler.LinearLR(self.optimizer, 0.1, 1, 5), lr_scheduler.CosineAnnealingLR(self.optimizer, 20)]
        chain = lr_scheduler.SequentialLR(self.optimizer, parts, [5])
        foreseen = forecast(self.optimizer, [chain, chain], 12)
        real = [chain.step() or chain.step() or self.optimizer.param_groups[0]["lr"] for _ in range(12)]
        self.assertEqual((foreseen.rates, foreseen.exhausted), (real, False))

    def test_a_closure_and_the_generators_stay_untouched(self):
        calls = []
        noisy = lr_scheduler.LambdaLR(self.optimizer, lambda k: calls.append(k) or random.random() + torch.rand(()))
        before = random.getstate(), torch.get_rng_state().tolist(), float(self.optimizer.param_groups[0]["lr"])
        self.assertEqual(len(set(forecast(self.optimizer, [noisy], 30).rates)), 30)
        after = random.getstate(), torch.get_rng_state().tolist(), float(self.optimizer.param_groups[0]["lr"])
        self.assertEqual((calls, after), ([0], before))

    def test_a_scheduler_that_raises_at_its_end_is_exhausted(self):
        table = lr_scheduler.LambdaLR(self.optimizer, [1, 0.5, 0.25].__getitem__)
        foreseen = forecast(self.optimizer, [table], 30)
        self.assertEqual((foreseen.rates, foreseen.exhausted), ([0.5, 0.25], True))


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


class Closed:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        raise OSError("only a worker opens the file")


def listed(loader):
    epoch = LoaderPass(loader, lambda: iter(loader), ("train.py:7", 0, 1))
    epoch.open()
    return describe(epoch, 0, 1, PLAN, None)


class Listings(unittest.TestCase):
    def test_a_subset_is_listed_by_the_indices_of_its_dataset(self):
        found = listed(DataLoader(Subset(torch.arange(30), [7, 3, 20, 11, 5]), 2))
        self.assertEqual((found.order.head, found.samples.head), ([0, 1, 2, 3, 4], [7, 3, 20, 11, 5]))
        self.assertEqual((found.batches, found.complete, found.readable, found.contents.count), (3, True, True, 5))

    def test_equal_datasets_have_one_fingerprint(self):
        one, same, other = (listed(DataLoader(torch.arange(30) + shift, 4)).fingerprint for shift in (0, 0, 1))
        self.assertEqual((one == same, one == other), (True, False))

    def test_a_read_error_is_reported(self):
        found = listed(DataLoader(Closed(), 2))
        self.assertEqual((found.unreadable, found.complete), ("OSError: only a worker opens the file", True))

    def test_an_endless_sampler_is_listed_by_its_first_pass(self):
        found = listed(DataLoader(torch.arange(30), 64, sampler=itertools.cycle(range(30))))
        self.assertEqual((found.endless, found.complete, found.samples.head), (True, False, list(range(30))))

    def test_only_a_stream_that_ends_is_complete(self):
        short, endless = (listed(DataLoader(Stream(source), 4)) for source in (range(10), itertools.count()))
        self.assertEqual((short.complete, short.batches, endless.complete), (True, 3, False))

    def test_a_stream_that_raises_is_a_problem(self):
        found = listed(DataLoader(Stream(map(math.sqrt, [4, 1, -1])), 1))
        self.assertEqual((found.problem.partition(":")[0], found.complete), ("ValueError", False))


if __name__ == "__main__":
    unittest.main()
