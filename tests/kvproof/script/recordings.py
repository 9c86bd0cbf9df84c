"""Made-up recordings, and the results that kvproof gives them."""

import numpy as np

from kvproof.guest.protocol.events import LossTerm
from kvproof.guest.protocol.script import Occurrence
from kvproof.guest.recorder import tally
from kvproof.script.recording import Step, Trace
from kvproof.script.step import MicroBatch
from kvproof.script.trial import Trial
from kvproof.script.verdicts import JUDGES, Subject, Verdicts, consult

STEPS = 6
INIT = [Occurrence(what="init", site="train.py:3")]


def sketches(vector):
    return {"weight": vector[:40].tobytes(), "bias": vector[40:].tobytes()}


def mean_over(count):
    """Return the backward pass of a mean over so many elements."""
    return [MicroBatch(loss=1.0, terms={1: LossTerm(1, count, 1 / count, 1.0, from_scalar=True)})]


def trace(gradients, **fields):
    fields = {"micro_batches": [MicroBatch()], **fields}
    return Trace(steps=[Step(gradient=sketches(each), **fields) for each in gradients], events=INIT)


def trial_of(devices, on_ranks, on_one, *, solos=True, noise=1e-7, joint=None, **fields):
    """`on_ranks` and `on_one` turn the ranks' own gradients, by rank then step, into the gradient of each run."""
    rng = np.random.default_rng(devices)
    own = rng.normal(size=(devices, STEPS, 48))
    due = on_one(own)
    return Trial(
        steps=STEPS,
        baseline=trace(due),
        ranks=[trace(on_ranks(own), **fields) for _ in range(devices)],
        joined_replay=trace(due, **{"micro_expected": 1, **(joint or {})}),
        perturbed_replay=trace(due + noise * rng.normal(size=due.shape)),
        rank_replays=[trace(each) for each in own] if solos else [],
    )


def mean(own):
    return own.mean(axis=0)


def tally_of(values, size=0):
    """Count with the recorder's own tally."""
    counted = tally.Tally(size)
    counted.add(values)
    return counted.report()


def verdicts_of(trial, *checks, intended=()):
    subject = Subject("train", "kvproof script -m train", dict.fromkeys(intended, "as in the paper"))
    return Verdicts({check: consult(check, trial) for check in checks or JUDGES}, trial, subject)


def result(check, trial, **options):
    return verdicts_of(trial, check, **options).results[list(JUDGES).index(check)]


def verdict(check, trial, **options):
    found = result(check, trial, **options)
    return found.verdict, found.cause


def notes(check, trial):
    return " ".join(verdicts_of(trial, check).notes)
