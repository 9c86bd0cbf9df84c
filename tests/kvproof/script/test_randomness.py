"""The judges of random draws and of a stream's workers, on logs that are written here."""

import random

import pytest

from kvproof.guest.protocol.draws import BatchDraws, Draws, DrawUse, StepDraws
from kvproof.guest.protocol.epochs import Epoch, LoaderUse, Tally
from kvproof.guest.protocol.events import Forward, Update
from kvproof.script.judges import randomness, workers
from kvproof.script.judges.finding import Finding, Note
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

BATCH, STEPS = 8, 4


def judged(events_of, *, seeds=(0, 0)):
    """`events_of(rank, step)` gives a step's draws and other events."""
    ranks = [Trace(), Trace()]
    for number, rank in enumerate(ranks):
        for step in range(STEPS):
            events = events_of(number, step)
            drawn = StepDraws(seeds[number], [each for each in events if isinstance(each, Draws)])
            others = [each for each in events if not isinstance(each, Draws)]
            for event in (*others, Forward(samples=BATCH), drawn, Update()):
                rank.add(event)
    return list(randomness.judge(Trial(steps=STEPS, baseline=Trace(), ranks=ranks)))


def causes(outcomes):
    return {f"{each.verdict} {each.cause}" for each in outcomes if isinstance(each, Finding) and each.cause}


def noise(rank, state, *, numbers=80, trains=True, **use):
    use = DrawUse("add", **{"operand": state, "result": hash((rank, state)), "rows": BATCH, **use})
    return [Draws("train.py:9", "", 1, numbers, [state], [0], rows=BATCH, trains=trains, uses=[use])]


@pytest.mark.parametrize(
    ("events_of", "expected"),
    [
        (lambda rank, step: noise(rank, step), {"fail shared-draws"}),
        (lambda rank, step: noise(rank, step + rank), {"fail shared-draws"}),
        (lambda rank, step: noise(rank, step + 100 * rank), {"warn shared-draws"}),
        (lambda rank, step: noise(rank, step, numbers=BATCH), {"warn shared-draws"}),
        (lambda rank, step: noise(rank, step, operand=rank), set()),
        (lambda rank, step: noise(rank, step, rows=0), set()),
        (lambda rank, step: noise(rank, step, trains=False), set()),
        (lambda rank, step: [] if step else noise(rank, step), set()),
    ],
    ids=["noise", "lag", "one stream", "flips", "slices", "one for all samples", "evaluation", "made once"],
)
def test_equal_draws_in_a_step_count_only_where_samples_share_them(events_of, expected):
    assert causes(judged(events_of)) == expected


def test_a_few_shared_numbers_fail_where_the_ranks_were_meant_to_differ():
    assert causes(judged(lambda rank, step: noise(rank, step, numbers=BATCH), seeds=(0, 1))) == {"fail shared-draws"}


def test_equal_dropout_masks_are_a_note():
    outcomes = judged(lambda rank, step: noise(rank, step, gate=True, learned=True))
    assert not causes(outcomes)
    assert any(isinstance(each, Note) and "dropout" in each.text for each in outcomes)


def loader(start, *, keyed=False, training=True):
    """Two epochs of two workers. `start(rank, worker, epoch)` is where a worker's generator starts."""

    def events_of(rank, step):
        epoch, worker = divmod(step, 2)
        states = [1000 * start(rank, worker, epoch) + each for each in range(BATCH)]
        line = Draws("train.py:5", "", BATCH, BATCH, states, states if keyed else states[:1] * BATCH)
        samples = [hash((rank, step, each)) for each in range(BATCH)]
        return [
            BatchDraws("train.py:8", 0, epoch, worker, False, samples, [line]),
            LoaderUse("train.py:8", 0, epoch, training),
        ]

    return events_of


@pytest.mark.parametrize(
    ("events_of", "expected"),
    [
        (loader(lambda rank, worker, epoch: 4 * rank + 2 * worker + epoch), set()),
        (loader(lambda rank, worker, epoch: 2 * worker + epoch), {"warn shared-draws"}),
        (loader(lambda rank, worker, epoch: 2 * rank + epoch), {"fail shared-draws"}),
        (loader(lambda rank, worker, epoch: 2 * rank + worker), {"fail repeated-draws"}),
        (loader(lambda *_: 0, keyed=True), set()),
        (loader(lambda *_: 0, training=False), set()),
    ],
    ids=["apart", "ranks", "workers", "epochs", "seeded for each sample", "evaluation"],
)
def test_a_loaders_draws_differ_by_rank_worker_and_epoch(events_of, expected):
    assert causes(judged(events_of)) == expected


def served(samples):
    kinds = sorted(set(samples))
    return Tally(count=len(samples), head=samples, hashes=kinds, times=list(map(samples.count, kinds)))


FIRST, SECOND = list(range(100)), list(range(100, 200))
LABELS, OTHER_LABELS = (random.Random(seed).choices(range(5), k=100) for seed in range(2))


@pytest.mark.parametrize(
    ("samples", "labels", "expected"),
    [
        ((FIRST, SECOND), (LABELS, OTHER_LABELS), set()),
        ((FIRST, FIRST), (), {"fail samples-repeated"}),
        ((FIRST, FIRST[::-1]), (), {"fail samples-repeated"}),
        ((LABELS, OTHER_LABELS), (), set()),
        ((FIRST, SECOND), (LABELS, LABELS), {"warn samples-repeated"}),
        ((FIRST, SECOND), ([0, 1, 2, 3] * 25,) * 2, set()),
    ],
    ids=["split", "copies", "shuffled copies", "few kinds", "augmented copies", "labels in a cycle"],
)
def test_a_streams_workers_serve_different_samples(samples, labels, expected):
    fields = [[each] for each in labels]
    epoch = Epoch("train.py:8", streams=True, complete=True, workers=list(map(served, samples)), worker_fields=fields)
    assert causes(workers.judge(epoch)) == expected
