"""The page of one run: `index.html`, and each run's page in the dashboard.

Every cell stands on it exactly once, under its anchor: among the findings, the skips or the passes. So any page may
link to any cell of any run, and a large run only shortens what is said of each.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from html import escape

from markupsafe import Markup

from kvproof.archive.run_context import context_of
from kvproof.archive.triage import Triage
from kvproof.model.record import Result, RunRecord, Verdict
from kvproof.report import pages, passes, summary, triage_text
from kvproof.report.summary import FindingGroup, Tally, group_by
from kvproof.report.text import clipped, printable

_TEXT_MIN_CHARACTERS, _TEXT_MAX_CHARACTERS = 160, 2000
_CACHED_CELLS = 16384
_NO_SQUARE = f'<td class="none">{pages.SIGNS["none"]}</td>'


@dataclass(frozen=True)
class Budget:
    """How much a page tells."""

    in_full: int  # failed cells with their plot and the target's output
    in_full_for_a_cause: int
    characters: int  # shared among the messages of all other cells
    triage_items: int
    triage_cells: int  # of each item


FRESH = Budget(in_full=150, in_full_for_a_cause=20, characters=1_500_000, triage_items=60, triage_cells=200)
# A dashboard has hundreds of these pages.
PAST = Budget(in_full=40, in_full_for_a_cause=1, characters=200_000, triage_items=20, triage_cells=20)


@dataclass(frozen=True)
class _Sheet:
    """Every cell of one target: a row for each variant of each check, a column for each world."""

    target: str
    tally: Tally
    stores: dict[str, list[int]]  # the device counts under each kvstore
    rows: list[tuple[str, Markup]]  # the name and the squares


def _told_in_full(findings: list[FindingGroup], triage: Triage | None, budget: Budget) -> set[str]:
    """Choose the cells that the triage leads to, and an even share of each cause, however large another is."""
    items = triage_text.items(triage)[: budget.triage_items] if triage else []
    chosen = {item.results[0].id for item in items}
    shown = findings[: budget.in_full]
    for finding in shown:
        # One cell of each check comes before a second of any.
        firsts = {results[0].id for results in group_by(finding.results, lambda result: result.check).values()}
        results = sorted(finding.results, key=lambda result: result.id not in firsts)
        chosen.update(result.id for result in results[: min(budget.in_full // len(shown), budget.in_full_for_a_cause)])
    return chosen


# Lines and squares are made here, since a template takes several times as long over thousands of them. Most are the
# same on each of a dashboard's pages.
@lru_cache(maxsize=_CACHED_CELLS)
def _line(cell: str, verdict: Verdict, words: str, limit: int) -> str:
    return (
        f'<li id="{pages.anchor(cell)}"><b>{pages.SIGNS[verdict]} {verdict}</b> '
        f"<code>{escape(printable(cell))}</code> <span>{escape(clipped(words, limit))}</span></li>"
    )


def _lines(results: list[Result], limit: int) -> Markup:
    """Return a list item for each passing or skipped cell."""
    lines = [_line(r.id, r.verdict, passes.compared(r) if r.verdict == "pass" else r.message, limit) for r in results]
    return Markup("".join(lines))


@lru_cache(maxsize=_CACHED_CELLS)
def _square(cell: str, verdict: Verdict) -> str:
    # The Tab key stops only at cells in trouble.
    extra = 'tabindex="-1"' if verdict in ("pass", "skip") else f'title="{verdict}"'
    return f'<td class="{verdict}"><a href="#{pages.anchor(cell)}" {extra}>{pages.SIGNS[verdict]}</a></td>'


def _row_name(result: Result) -> str:
    return result.id.removeprefix(f"{result.target}/{result.kvstore}/d{result.devices}/w{result.workers}/")


def _sheet(target: str, results: list[Result]) -> _Sheet:
    present = {(result.kvstore, result.workers, result.devices) for result in results}
    worlds = sorted(present, key=lambda world: (summary.store_order(*world[:2]), world[2]))
    stores: dict[str, list[int]] = {}
    for kvstore, workers, devices in worlds:
        stores.setdefault(summary.store_label(kvstore, workers), []).append(devices)
    rows = []
    for name, own in sorted(group_by(results, _row_name).items()):
        by_world = {
            (result.kvstore, result.workers, result.devices): _square(result.id, result.verdict) for result in own
        }
        rows.append((name, Markup("".join([by_world.get(world, _NO_SQUARE) for world in worlds]))))
    return _Sheet(target, Tally(results), stores, rows)


def _conformance(targets: dict[str, list[Result]]) -> dict[str, list[Tally | None]]:
    """Return, for each check, its tally on each target."""
    columns = [group_by(results, lambda result: result.check) for results in targets.values()]
    checks = sorted({check for column in columns for check in column})
    return {check: [Tally(own[check]) if check in own else None for own in columns] for check in checks}


def _families(results: list[Result]) -> dict[str, Tally]:
    families = group_by(results, lambda result: result.check.partition(".")[0])
    return {name: Tally(own) for name, own in families.items()}


def _demands(result: Result) -> dict[str, str]:
    """Say what a result's check demands, as far as this kvproof knows the check."""
    from kvproof.checks.registry import CHECKS, INVARIANTS

    invariants = (f"{code} {INVARIANTS.get(code, '')}".strip() for code in result.invariants)
    parts = {
        "check": CHECKS[result.check].summary if result.check in CHECKS else "",
        "invariant": ", ".join(invariants),
    }
    return {label: value for label, value in parts.items() if value}


def render(
    record: RunRecord,
    triage: Triage | None,
    evidence: Collection[str],
    *,
    in_dashboard: bool = False,
    budget: Budget = FRESH,
) -> str:
    """Return the page. It links to the files named in `evidence`, which lie below its own folder."""
    findings = summary.findings(record.results)
    present = {result.id for result in record.results}
    share = budget.characters // max(len(record.results), 1)
    passed = (result for result in record.results if result.verdict == "pass")
    targets = group_by(summary.in_worlds(record.results), lambda result: result.target)
    return pages.render(
        "run.html",
        record=record,
        run=record.run,
        triage=triage,
        top=summary.headline(record, triage),
        grids=summary.grids(record.results),
        families={target: _families(own) for target, own in targets.items() if len(targets) <= 2},
        demands=_demands,
        budget=budget,
        findings=findings,
        in_full=_told_in_full(findings, triage, budget),
        text_limit=min(max(share, _TEXT_MIN_CHARACTERS), _TEXT_MAX_CHARACTERS),
        passed=group_by(passed, lambda result: result.target),
        lines=_lines,
        address=lambda cell: f"#{pages.anchor(cell)}" if cell in present else "",
        evidence=evidence,
        conformance=_conformance(targets) if len(targets) > 1 else {},
        fault_checks=sorted({check for fault in record.faults for check in fault.caught_by}),
        sheets=[_sheet(target, results) for target, results in targets.items()],
        run_context=context_of(record),
        in_dashboard=in_dashboard,
    )
