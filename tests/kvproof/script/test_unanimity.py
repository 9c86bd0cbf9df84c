"""Made-up long runs: whether their ranks have parted, and at which line."""

from dataclasses import replace

import pytest

from kvproof.guest.protocol.decisions import LinesRun, ValueRead
from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.guest.protocol.events import Backward, Collective, Update
from kvproof.guest.protocol.script import Change, Ending, Occurrence
from kvproof.script.judges import branches, parting, provocations
from kvproof.script.judges.lives import NeedsLife
from kvproof.script.recording import Trace

from .recordings import mean, trial_of, verdicts_of

CHECK = "protocol.unanimous"
REDUCE = Collective("allreduce", "train.py:14", [0, 1], "backward", [7], "float32")
BARRIER = Collective("barrier", "train.py:30", [0, 1])
STEP = [REDUCE, Update()]
CRASH = Ending("crashed", "IndexError", site="train.py:21")


def rank(*events, how="returned"):
    """A number is a line of the top level, and a pair one inside a call, with its depth."""
    trace = Trace()
    for event in (*events, how if isinstance(how, Ending) else Ending(how, communicating=how == "hung")):
        line, depth = event if isinstance(event, tuple) else (event, 1)
        trace.add(LinesRun([f"train.py:{line}"], [depth]) if isinstance(line, int) else event)
    return trace


def judged(answer):
    """`answer` gives the ranks of each long run that the judge asks for."""
    trial = trial_of(2, mean, mean)
    trial.no_lives = ""
    while True:
        try:
            return next(each for each in verdicts_of(trial, CHECK).results if each.check == CHECK)
        except NeedsLife as wanted:
            trial.lives |= {run.name: answer(run) for run in wanted.runs}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (rank(*STEP, BARRIER), rank(*STEP, replace(BARRIER, site="train.py:32"))),
        (rank(*STEP, Update(optimizer=1)), rank(*STEP)),
        (rank(*STEP, *[Backward(), Update(optimizer=1)] * 3), rank(*STEP, Backward(), Update(optimizer=1))),
        (rank(*STEP, replace(REDUCE, group=[0]), Collective("send", group=[0, 1])), rank(*STEP)),
        (rank(*STEP, how="stopped"), rank(*STEP, REDUCE, how="hung")),
        (rank(Occurrence("join"), *STEP, REDUCE), rank(Occurrence("join"), *STEP, *STEP)),
    ],
)
def test_ranks_may_differ_in_what_needs_no_partner(one, other):
    assert parting.of([one, other]) is None


@pytest.mark.parametrize(
    ("one", "other", "seen"),
    [
        (rank(*STEP), rank(*STEP, REDUCE, how="hung"), "rank 0 has finished, while rank 1 comes to allreduce of 7"),
        (rank(*STEP, *STEP), rank(*STEP, REDUCE), "an optimizer's step, while rank 1 has finished"),
        (rank(*STEP, REDUCE), rank(*STEP, replace(REDUCE, dtype="int32")), "allreduce of 7 int32"),
        (rank(*STEP), rank(*STEP, Collective("recv", group=[0, 1]), how="hung"), "rank 1 waits"),
    ],
)
def test_ranks_that_part_fail(one, other, seen):
    found = judged(lambda _: [one, other])
    assert (found.verdict, found.cause) == ("fail", "ranks-part")
    assert seen in found.seen


BATCH = [10, 11, 12, 14, REDUCE, 15, Update()]  # line 12 may skip it, by line 13
GOES_FIRST = [[1, 3, 4, 5, BARRIER], [1, 2, BARRIER, 3, 4]]


@pytest.mark.parametrize(
    ("one", "other", "line"),
    [
        ([*BATCH, 10, 11, 12, 13, *BATCH, 10], [*BATCH * 3, 10], 12),
        ([*BATCH, 10, 11, 12, 13, *BATCH * 3], BATCH * 4, 12),
        ([*GOES_FIRST[0], *BATCH, 20, 21, 22, 23, 30, BARRIER], [*GOES_FIRST[1], *BATCH, 20, 22, *BATCH], 22),
        ([*BATCH, 20, 21, *BATCH, 20, 21, 22, 30, BARRIER], [*BATCH, 20, *BATCH, 20, *BATCH], 21),
        ([*BATCH, 20, (3, 2), (5, 2), BARRIER], [*BATCH, 20, (3, 2), (4, 2), 20, *BATCH], 3),
        ([9, *STEP, (3, 2), (4, 2), 9, *STEP, (3, 2), (4, 2), (5, 2), 9, BARRIER], [9, *[*STEP, (3, 2), 9] * 3], 4),
    ],
    ids=[
        "continue",
        "continue-and-stopped",
        "after-harmless-blocks",
        "break-in-a-block-of-rank-0",
        "return",
        "flag-for-a-library",
    ],
)
def test_the_deciding_line_is_found(one, other, line):
    for ranks in ([rank(*one), rank(*other)], [rank(*other), rank(*one)]):
        assert branches.decision(ranks, (0, 1)).site == f"train.py:{line}"


def test_ranks_that_meet_again_have_no_deciding_line():
    assert branches.decision([rank(*start, *BATCH) for start in GOES_FIRST], (0, 1)) is None


@pytest.mark.parametrize(
    ("on_one", "changes", "verdict"),
    [
        (rank(*STEP * 2), [], "fail"),
        (rank(*STEP * 9, how="stopped"), [], "fail"),
        (rank(*STEP * 2, how="stopped"), [], "skip"),
        (rank(*STEP * 2, how=CRASH), [], "skip"),
        (rank(*STEP * 2), [Change("it was changed", may_crash=True)], "skip"),
    ],
)
def test_a_late_crash_fails_only_if_one_device_gets_past_it(on_one, changes, verdict):
    ranks = [rank(*STEP, how="cut"), rank(*changes, *STEP, how=CRASH)]
    found = judged(lambda run: [on_one] if run.devices == 1 else ranks)
    assert found.verdict == verdict
    assert "IndexError" in found.message


def test_a_run_that_was_stopped_does_not_claim_the_end():
    found = judged(lambda _: [rank(*STEP * 3, how="stopped")] * 2)
    assert (found.verdict, found.compared) == ("pass", {"steps": 3, "collectives": 3})
    assert "the first 3 steps" in found.message


def test_a_rank_that_is_a_batch_ahead_has_skipped_one():
    start, batch = LoaderUse("train.py:10", 0, 1), LoaderBatch("train.py:10", 0, 1, size=4)
    steady = rank(start, *[batch, *STEP] * 8, how="stopped")
    ahead = rank(start, *[batch, *STEP] * 5, batch, *[batch, *STEP] * 3, how="stopped")
    assert parting.skipped_batches([steady, ahead]).step == 5
    assert parting.skipped_batches([steady, steady]) is None


def reading(own, *events, how="returned"):
    reads = [ValueRead("loss", "number", 1, own), ValueRead("reduced", "number", 1, "0x1p0")]
    return rank(*STEP, *reads, *STEP * 3, *events, how=how)


def test_only_a_value_that_no_other_rank_has_is_provoked():
    assert provocations.own_readers([reading("0x2p0"), reading("0x3p0")]) == {"loss": "number"}


@pytest.mark.parametrize(("how", "due"), [("returned", ("warn", "lone-decision")), (CRASH, ("pass", None))])
def test_a_provoked_rank_may_end_the_job_but_not_leave_it(how, due):
    def answer(run):
        if run.life.provocation.kinds:
            return [reading("0x2p0", how=how), reading("0x3p0", REDUCE, how="hung")]
        return [reading("0x2p0", *STEP), reading("0x3p0", *STEP)]

    found = judged(answer)
    assert (found.verdict, found.cause) == due
