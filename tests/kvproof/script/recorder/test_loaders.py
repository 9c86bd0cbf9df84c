"""The recorder's parts for loaders and schedules."""

import itertools
import math
import random
import unittest
from types import SimpleNamespace
from unittest import mock

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset

from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.guest.protocol.script import Plan
from kvproof.guest.recorder.epoch_listing import describe
from kvproof.guest.recorder.loader_pass import LoaderPass
from kvproof.guest.recorder.loaders import Loaders
from kvproof.guest.recorder.schedules import forecast
from kvproof.guest.recorder.tape import Tape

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


class Passes(unittest.TestCase):
    def setUp(self):
        for name in ("__iter__", "__len__"):  # so that the recorder's wrappers go again
            self.enterContext(mock.patch.object(DataLoader, name, getattr(DataLoader, name)))
        self.log = []
        plan, channel = SimpleNamespace(limit_s=0, epoch_batches=0), SimpleNamespace(send=self.log.append)
        self.observer = SimpleNamespace(plan=plan, channel=channel, tape=Tape(), evaluations=0, trainings=0)
        self.loaders = Loaders(self.observer)

    def go_through(self, loader, *, training):
        served = 0
        for _ in loader:
            served += 1
            if training:
                self.observer.trainings += 1
                self.loaders.note_backward()
            else:
                self.observer.evaluations += 1
        return served

    def test_each_batch_and_each_use_is_logged(self):
        train, held_out = DataLoader(range(5), 3), DataLoader(range(4), 4)
        for loader in (train, held_out, train):
            self.go_through(loader, training=loader is train)
        batches = [(each.loader, each.epoch, each.size) for each in self.log if isinstance(each, LoaderBatch)]
        uses = [(each.loader, each.epoch, each.training) for each in self.log if isinstance(each, LoaderUse)]
        self.assertEqual(batches, [(0, 1, 3), (0, 1, 2), (1, 1, 4), (0, 2, 3), (0, 2, 2)])
        self.assertEqual(uses, [(0, 1, True), (1, 1, False), (0, 2, True)])

    def test_a_short_run_ends_epochs_early_and_keeps_evaluations_uneven(self):
        self.observer.plan.epoch_batches = 3
        self.assertEqual(self.go_through(DataLoader(range(100)), training=True), 3)
        served = [self.go_through(DataLoader(range(size)), training=False) for size in (9, 1600, 1601)]
        self.assertEqual(served, [9, 16, 17])
