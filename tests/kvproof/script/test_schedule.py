"""The judge of the learning-rate schedule, on made-up scripts that answer its short runs."""

import math
from dataclasses import dataclass
from itertools import count

import pytest

from kvproof.guest.protocol.epochs import Epoch, LoaderBatch, LoaderUse
from kvproof.guest.protocol.events import Update
from kvproof.guest.protocol.schedules import Forecast, Schedule
from kvproof.guest.protocol.script import Ending
from kvproof.script.judges.decay import end_of
from kvproof.script.judges.short_runs import NeedsShortRun
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import ShortRun, Trial

from .recordings import notes, result, verdict

SCHEDULE, EPOCH = "counts.schedule", 100


def linear(step, end=200):
    return max(0, 1 - step / end)


def cosine(step, end=200):
    return 0.1 + 1 + math.cos(math.pi * step / end)


def power(step, end=200):
    return linear(step, end) ** 0.9


def warm_up(step, end):
    return min(1, (step + 1) / end)


def stairs(step, end):
    return 0.1 ** (step // end)


@pytest.mark.parametrize("shape", [linear, cosine, power])
@pytest.mark.parametrize(("end", "shown"), [(30, 5), (200, 6), (200, 900), (5000, 20), (400_000, 100_000)])
def test_the_end_of_a_decay_is_found_or_extrapolated(shape, end, shown):
    assert end_of([shape(step, end) for step in range(shown)]) == pytest.approx(end, abs=1)


@pytest.mark.parametrize(
    "rate", [lambda k: 1, lambda k: warm_up(k, 9), lambda k: stairs(k, 9), lambda k: 0.99**k, lambda k: (k + 1) ** -0.5]
)
def test_other_schedules_have_no_end(rate):
    assert end_of([rate(step) for step in range(50)]) is None


def stopped(rate, steps, **fields):
    return Trace(steps=[Step(rates=[rate(step)], **fields) for step in range(steps)], ending=Ending(how="stopped"))


def never_ending(trial):
    """Answer each short run that the judge asks for with one that ran out of time."""
    while True:
        try:
            return result(SCHEDULE, trial)
        except NeedsShortRun as wanted:
            ranks = [Trace(ending=Ending("stopped"))] * len(wanted.epoch_batches)
            trial.short_runs.append(ShortRun(epoch_batches=wanted.epoch_batches, steps=wanted.steps, ranks=ranks))


@pytest.mark.parametrize(
    ("rate", "samples", "expected"),
    [
        (linear, 8, "pass"),
        (lambda step: 4 * linear(step), 8, "pass"),  # scaled by the world size
        (lambda step: linear(step) * (1 + 3 * step / 20), 8, "pass"),  # warming up to that
        (lambda step: linear(4 * step), 8, "pass"),  # the same by samples
        (lambda step: linear(4 * step), 2, "fail"),  # the global batch is one device's
        (lambda step: linear(step / 4), 8, "fail"),
    ],
)
def test_a_schedule_keeps_its_pace_in_steps_or_in_samples(rate, samples, expected):
    baseline, joined = stopped(linear, 80, samples=8), stopped(linear, 20, samples=8)
    trial = Trial(steps=20, baseline=baseline, ranks=[stopped(rate, 20, samples=samples)] * 4, joined_replay=joined)
    assert never_ending(trial).verdict == expected


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (linear, []),
        (lambda step: linear(4 * step), [("fail", "param_groups[1]")]),
        (lambda _: 0.0, [("warn", "param_groups[1]")]),
    ],
)
def test_every_parameter_group_keeps_its_pace(rate, expected):
    def run(function):
        steps = [Step(rates=[0.1, function(step)], samples=8) for step in range(40)]
        return Trace(steps=steps, ending=Ending("stopped"))

    found = never_ending(Trial(steps=20, baseline=run(linear), ranks=[run(rate)] * 2, joined_replay=run(linear)))
    assert [(each.verdict, each.where[-15:]) for each in [found] if each.cause] == expected


@dataclass
class Script:
    """`end` and `epochs` are functions of the device count."""

    end: object
    shape: object = linear
    epochs: object = lambda devices: 3
    most_steps: int = 0
    ticks_for_each_rank: bool = False

    def run(self, devices, steps, epoch_batches=0):
        trace, batches = Trace(), EPOCH // devices
        ticks = devices if self.ticks_for_each_rank else 1
        rates = [self.shape(step * ticks, self.end(devices)) for step in range(2000)]
        for epoch in range(1, self.epochs(devices) + 1) if self.epochs else count(1):
            for batch in range(epoch_batches or batches):
                step = len(trace.steps)
                trace.add(LoaderBatch("train.py:7", epoch=epoch))
                if not batch:
                    trace.add(LoaderUse("train.py:7", epoch=epoch))
                trace.add(Schedule(step * ticks))
                if step == 2:
                    trace.add(Forecast(rates[3:]))
                trace.add(Update(rates=[rates[step]]))
                if step + 1 in (steps, self.most_steps):
                    trace.add(Epoch("train.py:7", complete=True, batches=batches))
                    trace.add(Ending("stopped" if step + 1 == steps else "returned"))
                    return trace
        return trace

    def trial(self, **fields):
        return Trial(steps=6, baseline=self.run(1, 6), ranks=[self.run(2, 6)] * 2, **fields)

    def judged(self):
        """Return the verdict, and how many short runs it took."""
        trial = self.trial()
        while True:
            try:
                return verdict(SCHEDULE, trial)[0], len(trial.short_runs)
            except NeedsShortRun as wanted:
                batches, steps = wanted.epoch_batches, wanted.steps
                ranks = [self.run(len(batches), steps, own) for own in batches]
                trial.short_runs.append(ShortRun(epoch_batches=batches, steps=steps, ranks=ranks))


@pytest.mark.parametrize("shape", [linear, cosine])
@pytest.mark.parametrize(
    ("fields", "expected", "runs"),
    [
        ({"end": lambda n: 300 // n}, "pass", 0),
        ({"end": lambda n: 300}, "fail", 2),
        ({"end": lambda n: 300, "ticks_for_each_rank": True}, "pass", 1),
        ({"end": lambda n: 300 // n, "ticks_for_each_rank": True}, "fail", 2),
        ({"end": lambda n: 450}, "pass", 0),  # longer than the run on one device too
        ({"end": lambda n: 500}, "pass", 2),
        ({"end": lambda n: 300, "epochs": None, "most_steps": 300}, "pass", 1),
        ({"end": lambda n: 300, "epochs": lambda n: 3 * n, "most_steps": 300}, "pass", 1),
        ({"end": lambda n: 270 * n, "epochs": None, "most_steps": 270, "ticks_for_each_rank": True}, "pass", 0),
        ({"end": lambda n: 270, "epochs": None, "most_steps": 270, "ticks_for_each_rank": True}, "fail", 2),
        ({"end": lambda n: 270, "epochs": lambda n: 3 * n, "ticks_for_each_rank": True}, "fail", 2),
    ],
)
def test_a_decay_that_ends_with_one_devices_run_must_end_with_the_ranks(shape, fields, expected, runs):
    assert Script(shape=shape, **fields).judged() == (expected, runs)


@pytest.mark.parametrize("shape", [warm_up, stairs])
def test_a_schedule_with_no_decay_needs_no_further_run(shape):
    assert Script(lambda n: 300, shape).judged() == ("pass", 0)


def test_a_run_that_cannot_be_counted_in_time_takes_the_declared_epochs_or_says_so():
    script = Script(lambda n: 300)
    assert never_ending(script.trial(declared_epochs=3)).cause == "schedule-pace"
    assert never_ending(trial := script.trial()).cause is None
    assert "Give its --epochs" in notes(SCHEDULE, trial)


def test_nothing_is_compared_with_a_baseline_that_took_no_step():
    rank = Script(lambda n: 300).run(2, 6)
    trial = Trial(steps=6, baseline=Trace(), ranks=[rank] * 2, joined_replay=rank, mirrored=True)
    assert verdict(SCHEDULE, trial) == ("skip", None)
