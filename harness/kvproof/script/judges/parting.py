"""Compares what the ranks of one run have to do together: their collectives and their steps."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, zip_longest

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.guest.protocol.events import Collective, Update
from kvproof.script.judges import completion, short_runs
from kvproof.script.recording import Trace

_BETWEEN_TWO = ("send", "recv")
_OF_ONE_SIZE = ("allreduce", "broadcast", "reduce")  # the others may be handed another size on each rank
_MOSTLY = 0.75

Pair = tuple[int, int]


@dataclass(frozen=True)
class Meeting:
    """Two that are equal can be each other's partner. Either arm of a branch may hold one."""

    what: str
    kind: tuple[object, ...]
    site: str = field(default="", compare=False)


def _joint_optimizers(rank: Trace) -> set[int]:
    """A rank may fit something by itself, such as a probe: most of those gradients come with no collective."""
    votes: Counter[int] = Counter()
    for step in rank.steps:
        votes[step.optimizer] += -1 if step.micro and not step.of(Collective) else 1
    return {0, *(optimizer for optimizer, count in votes.items() if count > 0)}


class Meetings:
    """Picks out the events in which both ranks of a pair must take part."""

    def __init__(self, ranks: Sequence[Trace], pair: Pair) -> None:
        self._pair = set(pair)
        self._optimizers = set.intersection(*(_joint_optimizers(ranks[number]) for number in pair))

    def of(self, event: Message) -> Meeting | None:
        if isinstance(event, Update) and event.optimizer in self._optimizers:
            return Meeting("an optimizer's step", (event.optimizer,), event.site)
        if not isinstance(event, Collective) or event.name.startswith(_BETWEEN_TWO):
            return None
        if not self._pair <= set(event.group):
            return None
        size = f" of {math.prod(event.shape)} {event.dtype}" if event.name in _OF_ONE_SIZE else ""
        return Meeting(event.name + size, tuple(event.group), event.site)

    def in_log(self, rank: Trace) -> list[Meeting]:
        return [meeting for event in rank.log if (meeting := self.of(event))]


@dataclass(frozen=True)
class Parting:
    pair: Pair
    step: int  # how many the two took before it
    seen: str
    site: str = ""


def _doing(number: int, meeting: Meeting | None) -> str:
    if meeting is None:
        return f"rank {number} has finished"
    return f"rank {number} comes to {meeting.what}" + (f" at {meeting.site}" if meeting.site else "")


def _mismatch(ranks: Sequence[Trace], pair: Pair) -> Parting | None:
    meetings, steps = Meetings(ranks, pair), 0
    for both in zip_longest(*(meetings.in_log(ranks[number]) for number in pair)):
        if any(each is None and not has_finished(ranks[n]) for n, each in zip(pair, both, strict=True)):
            return None
        if both[0] != both[1]:
            site = next(each.site for each in both[::-1] if each)
            return Parting(pair, steps, ", while ".join(map(_doing, pair, both)), site)
        steps += both[0].what.endswith("step")
    return None


def moment(step: int) -> str:
    return f"after step {step}" if step else "before the first step"


def scalers_disagree(ranks: Sequence[Trace]) -> bool:
    """Say whether the loss scalers skipped unequally often, before one of the steps that all ranks took."""
    steps = min(len(rank.steps) for rank in ranks)
    return len({tuple(skip.step for skip in rank.happened("scaler-skip") if skip.step < steps) for rank in ranks}) > 1


def has_finished(rank: Trace) -> bool:
    """The log of a run in progress has no ending yet."""
    return rank.ending.how in ("returned", "vanished") and any(event is rank.ending for event in reversed(rank.log))


def pairs(ranks: Sequence[Trace]) -> list[Pair]:
    return list(combinations(range(len(ranks)), 2))[: len(ranks) - 1]  # each with rank 0


def mismatch(ranks: Sequence[Trace]) -> Parting | None:
    """Return the first meeting that has the wrong partner, or none. Under join(), one rank stands in for the rest."""
    if any(rank.happened("join") for rank in ranks):
        return None
    found = filter(None, (_mismatch(ranks, pair) for pair in pairs(ranks)))
    return min(found, key=lambda each: each.step, default=None)


def crashed_by_itself(ranks: Sequence[Trace]) -> int | None:
    """Return a rank that ended the job, unless it did so in a collective that had the wrong partner."""
    number = completion.first_to_fail(list(ranks))
    if number is None:
        return None
    ending = ranks[number].ending
    return None if ending.communicating and (ending.signal == "SIGABRT" or mismatch(ranks)) else number


def of(ranks: Sequence[Trace]) -> Parting | None:
    """Return how the ranks of a run that is over have parted. A rank that was stopped leaves the others waiting."""
    if found := mismatch(ranks):
        return found
    hows = {rank.ending.how for rank in ranks}
    aborted = any(rank.ending.signal == "SIGABRT" and rank.ending.communicating for rank in ranks)
    if not aborted and ("hung" not in hows or hows & {"stopped", "stalled"}):
        return None
    number = max(range(len(ranks)), key=lambda n: ranks[n].ending.communicating)
    other = next((n for n, rank in enumerate(ranks) if rank.ending.site != ranks[number].ending.site), int(not number))
    seen = "; ".join(completion.positions_of(list(ranks)))
    steps = min(len(rank.steps) for rank in ranks)
    return Parting((min(number, other), max(number, other)), steps, seen, ranks[number].ending.site)


def _batches_by_step(rank: Trace) -> list[int]:
    """The last entry counts those after the last step."""
    passes = {(use.site, use.loader) for use in short_runs.training_passes(rank)}
    counts = [0]
    for event in rank.log:
        if isinstance(event, Update):
            counts.append(0)
        elif isinstance(event, LoaderBatch):
            counts[-1] += (event.site, event.loader) in passes
    return counts


def skipped_batches(ranks: Sequence[Trace]) -> Parting | None:
    """Return where ranks that mostly keep pace have come to the same step after unequal numbers of batches."""
    if any(rank.happened("join") for rank in ranks):
        return None
    for pair in pairs(ranks):
        counts = list(zip(*(_batches_by_step(ranks[number]) for number in pair), strict=False))
        whole = counts[:-1]
        unequal = [step for step, (one, other) in enumerate(whole) if one != other]
        totals = [sum(each) for each in zip(*whole, strict=True)]
        if unequal and len(unequal) <= (1 - _MOSTLY) * len(whole) and totals[0] != totals[1] and all(totals):
            seen = " and ".join(f"rank {n} has had {total} batches" for n, total in zip(pair, totals, strict=True))
            return Parting(pair, unequal[0], f"after {len(whole)} steps, {seen}")
    return None
