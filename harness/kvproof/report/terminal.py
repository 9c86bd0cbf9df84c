"""What a run shows in the terminal. Output to a pipe or a log is plain text."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.text import Text

from kvproof.archive.triage import Triage
from kvproof.model.record import WORST_FIRST, Result, RunRecord, Verdict
from kvproof.report import passes, summary, triage_text
from kvproof.report.text import counted, duration, one_line

__all__ = ["Progress", "print_summary", "print_triage"]

_MOST_CELLS_NAMED = 5  # of one finding. A larger one is told by its reach, and the report names its cells.
_STYLES = {"pass": "green", "fail": "bold red", "error": "bold magenta", "warn": "yellow", "known": "cyan"}
_MOST_FINDINGS = 10
_MOST_NOTES = 10


class Progress:
    """A bar on standard error while cells finish. It shows nothing unless that is a terminal."""

    def __init__(self, total: int) -> None:
        from rich import progress

        self._counts: Counter[Verdict] = Counter()
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(file=sys.stderr),
            disable=not sys.stderr.isatty(),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, result: Result) -> None:
        self._counts[result.verdict] += 1
        present = [verdict for verdict in WORST_FIRST if self._counts[verdict]]
        counts = "  ".join(
            f"[{_STYLES.get(verdict, 'dim')}]{self._counts[verdict]} {verdict}[/]" for verdict in present
        )
        self._bar.update(self._task, advance=1, description=counts)


def print_summary(record: RunRecord, out: Path, *, triage: Triage | None = None) -> None:
    """Print the grids, the findings by cause, the triage, the verdict and the report's path, in bounded space."""
    _print(_summary_lines(record, out, triage))


def print_triage(triage: Triage, *, most_cells: int | None) -> None:
    """Print a triage, naming at most `most_cells` cells of each item."""
    lines = list(_triage_lines(triage, most_items=None, most_cells=most_cells))
    if triage.regressions:
        lines += [Text(), Text(counted(triage.regressions, "regression"), _STYLES["fail"])]
    elif triage.previous:
        lines += [Text(), Text("No regression", _STYLES["warn" if triage.lost else "pass"])]
    _print(lines)


def _print(lines: Iterable[Text]) -> None:
    # Lines are never folded, so that a replay command can be copied whole.
    console = Console(file=sys.stdout, soft_wrap=True, highlight=False)
    console.print(Text("\n").join(lines))


def _summary_lines(record: RunRecord, out: Path, triage: Triage | None) -> Iterator[Text]:
    for grid in summary.grids(record.results):
        yield Text()
        yield from _grid_lines(grid)
    findings = summary.findings(record.results)
    urgent = [finding for finding in findings if finding.verdict != "known"]
    for finding in urgent[:_MOST_FINDINGS]:
        yield Text()
        yield from _finding_lines(finding)
    if left := urgent[_MOST_FINDINGS:]:
        yield Text(f"\n{counted(len(left), 'more cause')} in the report: {one_line(', '.join(f.cause for f in left))}")
    if triage:
        yield Text()
        yield from _triage_lines(triage, most_items=_MOST_FINDINGS, most_cells=0)
    yield Text()
    notes = list(_notes(record, [finding for finding in findings if finding.verdict == "known"]))
    for label, note in notes[:_MOST_NOTES]:
        yield Text.assemble((f"{label}: ", "dim"), one_line(note, 600))
    if len(notes) > _MOST_NOTES:
        yield Text(f"{counted(len(notes) - _MOST_NOTES, 'more note')} in the report")
    if compared := passes.totals(record.results):
        yield Text.assemble(("The passes compared ", "dim"), one_line(compared, 600))
    top = summary.headline(record, triage)
    took = f" in {duration(seconds)}" if (seconds := summary.running_s(record.run)) else ""
    yield Text.assemble((top.verdict.upper(), f"bold {_STYLES[top.verdict]}"), f": {top.sentence} ({top.tally}){took}")
    yield Text(f"Report: {one_line(str(out / 'index.html'), 4096)}")


def _notes(record: RunRecord, known: list[summary.FindingGroup]) -> Iterator[tuple[str, str]]:
    for fault in record.faults:
        if not (fault.fired and fault.caught_by):
            yield "not caught" if fault.fired else "never fired", fault.name
    for caveat in summary.caveats(record):
        yield "note", caveat
    for notice, results in summary.notices(record.results).items():
        others = f" and {len(results) - 1} more" if results[1:] else ""
        yield "notice", f"{results[0].id}{others}: {notice}"
    if known:
        causes = Counter(finding.cause for finding in known for _ in finding.results)
        yield "known", ", ".join(f"{cause} ({count})" for cause, count in causes.most_common())
    if reasons := summary.skips(record.results):
        reason, results = next(iter(reasons.items()))
        others = f" ({counted(len(reasons) - 1, 'more reason')} in the report)" if len(reasons) > 1 else ""
        yield "skipped", f"{counted(len(results), 'cell')}: {reason}{others}"


def _grid_lines(grid: summary.Grid) -> Iterator[Text]:
    table = [[Text("kvstore", "dim"), *(Text(counted(count, "device"), "dim") for count in grid.devices)]]
    for label, tallies in grid.rows.items():
        cells = (Text(tally.brief, _STYLES.get(tally.worst, "dim")) if tally else Text("-", "dim") for tally in tallies)
        table.append([Text(one_line(label, 60)), *cells])
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    yield Text.assemble("Target ", (one_line(grid.target), "bold"), f" (device mode: {grid.mode})")
    for row in table:
        for position, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cell.align("right" if position else "left", width)
        yield Text("  ") + Text("   ").join(row)


def _finding_lines(finding: summary.FindingGroup) -> Iterator[Text]:
    first = finding.results[0]
    yield Text.assemble(
        (f"{finding.verdict.upper()} {one_line(finding.cause)}", _STYLES[finding.verdict]),
        f": {counted(len(finding.results), 'cell')} ({one_line(finding.reach)})",
    )
    parts = {"cell": first.id, "what": first.message, **summary.facts(first), "replay": first.replay}
    for label, value in parts.items():
        if value:
            yield Text.assemble((f"  {label:<9}", "dim"), one_line(value, 4096 if label == "replay" else 700))
    if len(finding.results) <= _MOST_CELLS_NAMED:
        yield from (Text.assemble((f"  {'also':<9}", "dim"), one_line(result.id)) for result in finding.results[1:])


def _triage_lines(triage: Triage, *, most_items: int | None, most_cells: int | None) -> Iterator[Text]:
    for problem in triage.problems[:most_items]:
        yield Text.assemble(("Passed over in the archive: ", "yellow"), one_line(problem))
    if triage.previous is None:
        yield Text("Archived. There is no earlier run of this name to compare with.")
        return
    yield Text.assemble(f"Against {one_line(triage_text.stamp(triage.previous))}: ", (triage_text.gist(triage), "bold"))
    items = triage_text.items(triage)
    for item in items[:most_items]:
        style = _STYLES["fail" if item.regression else "pass" if item.kind == "fixed" else "warn"]
        about = "; ".join(filter(None, [item.cause, item.story]))
        size = f": {counted(len(item.results), 'cell')} ({one_line(item.reach)}) "
        yield Text.assemble("  ", (item.kind, style), size, one_line(about, 600))
        shown = item.results[:most_cells]
        yield from (Text(f"    - {one_line(result.id)}") for result in shown)
        if shown and len(shown) < len(item.results):
            yield Text(f"    and {len(item.results) - len(shown):,} more (--all names them)")
    for change in triage.changes[:most_items]:
        what = one_line(f"{change.what}: {change.before} -> {change.after}")
        yield Text.assemble("  ", (f"{change.side} changed", "yellow"), f": {what}")
    if most_items is not None and max(len(items), len(triage.changes), len(triage.problems)) > most_items:
        yield Text("  The report has the rest.")
