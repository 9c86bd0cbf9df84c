"""Finds a decision that a rank takes from a value of its own, before it has ever come out differently.

Rank 0 is told another value there. If the script reduces the value or the decision, all ranks follow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvproof.guest.protocol.decisions import LARGE, LATE, UNDEFINED, Provocation, ValueRead
from kvproof.guest.protocol.events import Forward
from kvproof.model.passing import Pass
from kvproof.script.judges import decisions, lives, parting, short_runs
from kvproof.script.judges.finding import Finding, Outcome, place
from kvproof.script.judges.lives import LifeRun, ranks_of
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_SHARE = 0.3
_MOST_QUIET_STEPS = 12  # a guard against spikes first has to see some ordinary values
_CASES = {
    UNDEFINED: "a value of its own is not finite",
    LARGE: "a value of its own is large, or stops improving",
    LATE: "its own clock is ahead",
}


def own_readers(ranks: Sequence[Trace]) -> dict[str, str]:
    """Return the form of each of rank 0's readers that never got a value which another rank read too."""
    elsewhere = {read.value for rank in ranks[1:] for read in rank.of(ValueRead)}
    reads = [read for read in ranks[0].of(ValueRead) if read.form != "clock"]
    shared = {read.reader for read in reads if read.value in elsewhere}
    return {read.reader: read.form for read in reads if read.step and read.reader not in shared}


def _provoked(run: LifeRun, provocation: Provocation) -> LifeRun:
    name = f"{run.name}, provoked: {' '.join(provocation.kinds)}"
    life = replace(run.life, weights="", provocation=provocation)
    return replace(run, name=name, purpose="with other values on one rank", life=life, share=_SHARE)


def _parting(trial: Trial, run: LifeRun, unprovoked: Sequence[Trace]) -> tuple[LifeRun, parting.Parting | None]:
    """A guard that ends the whole job is sound. So is a skipped batch, in a loop that counts the steps it has taken."""
    ranks = ranks_of(trial, run)
    if parting.crashed_by_itself(ranks) is not None:
        return run, None
    if (found := parting.of(ranks)) or short_runs.finished(ranks):
        return run, found
    if lives.steps_taken(ranks) <= run.life.provocation.after + 1 or parting.skipped_batches(ranks):
        if run.share < 1:
            return _parting(trial, replace(run, name=f"{run.name}, at length", share=1.0), unprovoked)
        if not short_runs.finished(unprovoked) and not parting.skipped_batches(unprovoked):
            return run, parting.skipped_batches(ranks)
    return run, None


def _finding(trial: Trial, run: LifeRun, found: parting.Parting) -> Finding:
    provocation = run.life.provocation
    message = (
        f"the ranks part as soon as one of them finds that {' or '.join(map(_CASES.__getitem__, provocation.kinds))}"
    )
    where = place(f"provoked on rank 0 after step {provocation.after}", found.site)
    finding = Finding("warn", "lone-decision", message, where, found.seen, "the same on all ranks", decisions.REMEDY)
    return decisions.named(finding, decisions.find(trial, run, provocation.after, found.step))


def _skips_a_batch(provoked: Trace, unprovoked: Trace) -> bool:
    """Say whether a rank has called its model more often for its steps than it does when left alone."""
    steps = len(provoked.steps) + (provoked.ending.how != "returned")  # it may have begun another
    usual = sum(call.training for step in unprovoked.steps[:steps] for call in step.of(Forward))
    return steps < len(unprovoked.steps) and sum(call.training for call in provoked.of(Forward)) > usual


def _only_rank_0_is_heard(trial: Trial, run: LifeRun, at_once: LifeRun) -> Finding | None:
    """All ranks have followed rank 0 in skipping a batch. They have to follow the last rank too."""
    ranks, provocation = ranks_of(trial, run), at_once.life.provocation
    readers = [read.reader for read in ranks[-1].of(ValueRead) if read.reader in provocation.readers]
    if not readers or not _skips_a_batch(ranks_of(trial, at_once)[0], ranks[0]):
        return None
    last = _provoked(run, replace(provocation, rank=trial.devices - 1))
    first, *_ = ranks_of(trial, replace(last, name=f"{last.name}, on the last rank"))
    if len(first.steps) <= provocation.after + 1 or first.ending.how not in ("returned", "stopped"):
        return None
    if _skips_a_batch(first, ranks[0]):
        return None
    return Finding(
        "warn",
        "lone-decision",
        "rank 0 alone decides from a value of its own that all ranks skip a batch",
        place(f"provoked after step {provocation.after}", readers[0].split()[1]),
        f"no batch is skipped when rank {trial.devices - 1}'s value is large or not finite",
        "a skip, as for rank 0's",
        "all-reduce the decision with MAX, and do not broadcast rank 0's",
    )


def judge(trial: Trial, run: LifeRun) -> Iterator[Outcome]:
    """`run` has kept its ranks together. All kinds are tried at once, and singly only if that had an effect."""
    ranks = ranks_of(trial, run)
    readers = own_readers(ranks)
    has_clock = any(read.form == "clock" for read in ranks[0].of(ValueRead))
    kinds = [LARGE] * ("number" in readers.values()) + [UNDEFINED] * bool(readers) + [LATE] * has_clock
    if not kinds:
        return
    provocation = Provocation(kinds, list(readers), max(1, min(_MOST_QUIET_STEPS, lives.steps_taken(ranks) // 3)))
    at_once, found = _parting(trial, _provoked(run, provocation), ranks)
    provoked = ranks_of(trial, at_once)
    was_stopped = (
        any(rank.ending.how == "stopped" for rank in provoked) and lives.steps_taken(provoked) > provocation.after + 1
    )
    if len(kinds) > 1 and (found or not (was_stopped or lives.steps_taken(provoked) >= lives.steps_taken(ranks))):
        for kind in kinds:
            single, alone = _parting(trial, _provoked(run, replace(provocation, kinds=[kind])), ranks)
            if alone:
                yield _finding(trial, single, alone)
                return
    if found:
        yield _finding(trial, at_once, found)
    elif unheard := _only_rank_0_is_heard(trial, run, at_once):
        yield unheard
    else:
        yield Pass({"provoked values": len(readers) + has_clock})
