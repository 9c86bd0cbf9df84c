"""A triage in words, shared by every report: its one-line gist, and its cells gathered into items."""

from collections import defaultdict
from dataclasses import dataclass

from kvproof.archive.triage import KINDS, Kind, Move, Triage
from kvproof.model.record import Result, Run
from kvproof.report.summary import commits, finding_key, reach, smallest_first
from kvproof.report.text import counted, minute


@dataclass(frozen=True)
class Item:
    """Cells to which the same thing happened."""

    kind: Kind
    regression: bool
    cause: str  # of the failure, if these cells fail now
    story: str
    results: list[Result]
    missing: bool  # this run has no result for them

    @property
    def reach(self) -> str:
        return reach(self.results)


def stamp(run: Run) -> str:
    """Name a run for a reader: when it started, its id, its commit and its planted fault."""
    commit = f", commit {commits(run)}" if commits(run) else ""
    fault = f", with the fault {run.fault}" if run.fault else ""
    return f"{minute(run.started_at)} (run {run.id}{commit}{fault})"


def counts(triage: Triage) -> dict[Kind, str]:
    """Return a phrase for each kind of move that occurred, such as "3 new failures"."""
    sizes = {kind: len(triage.of_kind(kind)) for kind in KINDS}
    return {kind: counted(n, kind) if kind == "new failure" else f"{n:,} {kind}" for kind, n in sizes.items() if n}


def gist(triage: Triage) -> str:
    if triage.previous is None:
        return "no earlier run to compare with"
    return ", ".join(counts(triage).values()) or "no cell changed"


def sameness(previous: Run, run: Run) -> str:
    """Say what is known to be as it was, where no change was found."""
    machines = [part.environment for whole in (previous, run) for part in whole.parts or [whole]]
    same = "The options, the machine and the packages' versions are as they were."
    if not all(machine.commit for machine in machines):
        return f"{same} No commit was recorded, so the code may have changed."
    if any(machine.uncommitted is None for machine in machines):
        return f"{same} So is the commit, but uncommitted changes were not recorded."
    if any(machine.uncommitted for machine in machines):
        return f"{same} So are the commit and the uncommitted changes."
    return f"{same} So is the commit, with no uncommitted changes."


def _story(move: Move) -> str:
    parts = [move.detail]
    if move.since:
        unbounded = move.kind != "still gone" and move.last_pass is None
        parts.append(f"since {stamp(move.since)}{' or earlier' if unbounded else ''}")
    if move.last_pass:
        parts.append(f"last passed {stamp(move.last_pass)}")
    return "; ".join(filter(None, parts))


def _cells(*moves: Move) -> list[Result]:
    return smallest_first(move.result for move in moves)


def items(triage: Triage) -> list[Item]:
    """Gather the moves: new failures first, and within a kind the largest item first."""
    groups: dict[tuple[object, ...], list[Move]] = defaultdict(list)
    for move in triage.moves:
        result, failing = move.result, move.kind in ("new failure", "flaky", "still failing")
        cause = f"{result.verdict}: {result.cause or 'unspecified'}" if failing and result.verdict != "pass" else ""
        story = move.kind, move.regression, move.detail, id(move.since), id(move.last_pass)
        groups[cause, cause and finding_key(result), story].append(move)
    found = [
        Item(first.kind, first.regression, str(key[0]), _story(first), _cells(first, *rest), first.missing)
        for key, (first, *rest) in groups.items()
    ]
    return sorted(found, key=lambda item: (KINDS.index(item.kind), -len(item.results)))
