"""The judge of the learning-rate schedule."""

import pytest

from kvproof.guest.protocol.epochs import Epoch
from kvproof.guest.protocol.schedules import Schedule
from kvproof.guest.protocol.script import Ending
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

from .recordings import STEPS, result, verdict

GRADIENT, NOT_JUDGED = "equivalence.gradient", ("error", "gradients-not-judged")


def linear(step):
    return 1 - step / 200


@pytest.mark.parametrize(
    ("rate", "samples", "due"),
    [
        (linear, 8, "pass"),
        (lambda step: 4 * linear(step), 8, "pass"),  # scaled by the world size
        (lambda step: linear(step) * (1 + 3 * step / 20), 8, "pass"),  # warming up to that
        (lambda step: linear(4 * step), 8, "pass"),  # the same by samples
        (lambda step: linear(4 * step), 2, "fail"),  # the global batch is one device's
        (lambda step: linear(step / 4), 8, "fail"),
    ],
)
def test_a_schedule_keeps_its_pace_in_steps_or_in_samples(rate, samples, due):
    def run(function, count, rows):
        return Trace(
            steps=[Step(rates=[function(s)], samples=rows) for s in range(count)], ending=Ending(how="stopped")
        )

    trial = Trial(
        steps=20, baseline=run(linear, 80, 8), ranks=[run(rate, 20, samples)] * 4, joined_replay=run(linear, 20, 8)
    )
    assert verdict("counts.schedule", trial)[0] == due


@pytest.mark.parametrize(
    ("rate", "due"),
    [
        (linear, []),
        (lambda step: linear(4 * step), [("fail", "param_groups[1]")]),
        (lambda _: 0.0, [("warn", "param_groups[1]")]),
    ],
)
def test_every_parameter_group_keeps_its_pace(rate, due):
    def run(function):
        return Trace(steps=[Step(rates=[0.1, function(step)], samples=8) for step in range(40)])

    trial = Trial(steps=20, baseline=run(linear), ranks=[run(rate)] * 2, joined_replay=run(linear))
    assert [(found.verdict, found.where[-15:]) for found in [result("counts.schedule", trial)] if found.cause] == due


@pytest.mark.parametrize(("length", "due"), [(150, "pass"), (300, "fail")])
def test_a_schedule_that_spans_one_devices_run_must_span_the_ranks(length, due):
    def run(batches, t_max):
        steps = [Step(rates=[1.0], schedules=[Schedule(steps=s, lengths={"T_max": t_max})]) for s in range(STEPS)]
        return Trace(steps=steps, epochs=[Epoch(site="", complete=True, batches=batches, planned_epochs=3)])

    assert verdict("counts.schedule", Trial(steps=STEPS, baseline=run(100, 300), ranks=[run(50, length)] * 2))[0] == due
