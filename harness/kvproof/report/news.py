"""A triage in words, shared by every report: its one-line gist, and its cells gathered into items."""

from collections import defaultdict
from dataclasses import dataclass

from kvproof.archive.triage import KINDS, Kind, Move, Triage
from kvproof.model.record import Result, Run
from kvproof.report.summary import finding_key, reach, smallest_first
from kvproof.report.text import counted, minute


@dataclass(frozen=True)
class Item:
    """Cells to which the same thing happened."""

    kind: Kind
    regression: bool
    cause: str  # of the failure, if these cells fail now
    story: str
    results: list[Result]

    @property
    def reach(self) -> str:
        return reach(self.results)


def stamp(run: Run) -> str:
    """Name a run for a reader: when it started, its id, its commit and its planted fault."""
    commit = f", commit {run.environment.commit[:12]}" if run.environment.commit else ""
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


def _story(move: Move) -> str:
    parts = [move.detail]
    if move.since:
        unbounded = move.kind != "still gone" and move.last_pass is None
        parts.append(f"since {stamp(move.since)}{' or earlier' if unbounded else ''}")
    if move.last_pass:
        parts.append(f"last passed {stamp(move.last_pass)}")
    return "; ".join(filter(None, parts))


def items(triage: Triage) -> list[Item]:
    """Gather the moves: new failures first, and within a kind the largest item first."""
    groups: dict[tuple[object, ...], list[Move]] = defaultdict(list)
    for move in triage.moves:
        result, failing = move.result, move.kind not in ("gone", "still gone", "fixed")
        cause = f"{result.verdict}: {result.cause or 'unspecified'}" if failing and result.verdict != "pass" else ""
        story = move.kind, move.regression, move.detail, id(move.since), id(move.last_pass)
        groups[cause, cause and finding_key(result), story].append(move)
    found = [
        Item(moves[0].kind, moves[0].regression, str(key[0]), _story(moves[0]), smallest_first(m.result for m in moves))
        for key, moves in groups.items()
    ]
    return sorted(found, key=lambda item: (KINDS.index(item.kind), -len(item.results)))
