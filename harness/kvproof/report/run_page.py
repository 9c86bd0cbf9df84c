"""The page of one run: `index.html`, and each run's page in the dashboard."""

from collections.abc import Collection
from dataclasses import dataclass

from markupsafe import Markup

from kvproof.archive.circumstances import circumstances
from kvproof.archive.triage import Triage
from kvproof.model.record import Result, RunRecord
from kvproof.report import pages, summary
from kvproof.report.summary import Finding, Tally, group_by


@dataclass(frozen=True)
class Budget:
    """How many cells a page tells in full, and how many more in one row each. The table of all cells has the rest."""

    in_full: int
    in_rows: int
    in_full_for_a_cause: int


FRESH = Budget(in_full=150, in_rows=3000, in_full_for_a_cause=20)
PAST = Budget(in_full=40, in_rows=200, in_full_for_a_cause=1)  # a dashboard has hundreds of these pages


@dataclass(frozen=True)
class _Section:
    finding: Finding
    in_full: list[Result]
    in_rows: list[Result]
    left_out: int


@dataclass(frozen=True)
class _Sheet:
    """Every cell of one target: a row for each variant of each check, a column for each world."""

    target: str
    tally: Tally
    stores: dict[str, list[int]]  # the device counts under each kvstore
    rows: list[tuple[str, str, Markup]]  # the name, the verdicts present, the cells


def _sections(findings: list[Finding], budget: Budget) -> list[_Section]:
    """Share the budget evenly among the causes, so that a large group does not crowd out a small one."""
    shown = findings[: budget.in_full]
    full, rows = (total // max(len(shown), 1) for total in (budget.in_full, budget.in_rows))
    sections = []
    for finding in shown:
        # One cell of each check comes before a second of any.
        firsts = {results[0].id for results in group_by(finding.results, lambda result: result.check).values()}
        results = sorted(finding.results, key=lambda result: result.id not in firsts)
        count = min(full, budget.in_full_for_a_cause)
        sections.append(
            _Section(finding, results[:count], results[count : count + rows], max(0, len(results) - count - rows))
        )
    return sections


def _cell(result: Result | None, linked: Collection[str]) -> str:
    verdict = result.verdict if result else "none"
    sign = pages.SIGNS[verdict]
    if result and result.id in linked:
        sign = f'<a href="#{pages.anchor(result.id)}" title="{verdict}">{sign}</a>'
    return f'<td class="{verdict}">{sign}</td>'


def _row_name(result: Result) -> str:
    return result.id.split("/", 4)[-1]


def _sheet(target: str, results: list[Result], linked: Collection[str]) -> _Sheet:
    present = {(result.kvstore, result.workers, result.devices) for result in results}
    worlds = sorted(present, key=lambda world: (summary.store_order(*world[:2]), world[2]))
    stores: dict[str, list[int]] = {}
    for kvstore, workers, devices in worlds:
        stores.setdefault(summary.store_label(kvstore, workers), []).append(devices)
    rows = []
    for name, own in sorted(group_by(results, _row_name).items()):
        by_world = {(result.kvstore, result.workers, result.devices): result for result in own}
        cells = Markup("".join([_cell(by_world.get(world), linked) for world in worlds]))
        rows.append((name, " ".join(sorted({result.verdict for result in own})), cells))
    return _Sheet(target, Tally(results), stores, rows)


def _conformance(targets: dict[str, list[Result]], linked: Collection[str]) -> dict[str, list[Tally | None]]:
    """Return, for each check, its tally on each target."""
    columns = [group_by(results, lambda result: result.check) for results in targets.values()]
    checks = sorted({check for column in columns for check in column})
    return {check: [Tally(own[check], linked) if check in own else None for own in columns] for check in checks}


def _families(results: list[Result], linked: Collection[str]) -> dict[str, Tally]:
    families = group_by(results, lambda result: result.check.partition(".")[0])
    return {name: Tally(own, linked) for name, own in families.items()}


def _demands(result: Result) -> dict[str, str]:
    """Say what a result's check demands, as far as this kvproof knows the check."""
    from kvproof.checks.catalogue import CHECKS, INVARIANTS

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
    sections = _sections(findings, budget)
    linked = {result.id for section in sections for result in section.in_full + section.in_rows}
    targets = group_by(summary.in_worlds(record.results), lambda result: result.target)
    return pages.render(
        "run.html",
        record=record,
        run=record.run,
        triage=triage,
        top=summary.headline(record, triage),
        grids=summary.grids(record.results, linked),
        families={target: _families(own, linked) for target, own in targets.items() if len(targets) <= 2},
        demands=_demands,
        sections=sections,
        causes_left_out=len(findings) - len(sections),
        linked=linked,
        evidence=evidence,
        conformance=_conformance(targets, linked) if len(targets) > 1 else {},
        fault_checks=sorted({check for fault in record.faults for check in fault.caught_by}),
        sheets=[_sheet(target, results, linked) for target, results in targets.items()],
        circumstances=circumstances(record),
        in_dashboard=in_dashboard,
    )
