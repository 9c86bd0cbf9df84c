"""The dashboard: a static site made from an archive, reading one run at a time."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from markupsafe import Markup

from kvproof.archive.evidence import read_evidence
from kvproof.archive.folder import Folder
from kvproof.archive.store import Archive, Entry
from kvproof.archive.triage import Tracker, Triage
from kvproof.model.errors import UsageError
from kvproof.model.record import WORST_FIRST, RunRecord
from kvproof.report import pages, run_page, site
from kvproof.report.cell_index import cell_index
from kvproof.report.exports import badge
from kvproof.report.history import History, Night, Row, Sighting

# The front page tells this many lineages in full, and shares this many grid rows among them.
_MOST_LINEAGES = 8
_MOST_FRONT_ROWS = 400


@dataclass(frozen=True)
class _Lineage:
    name: str
    slug: str
    nights: list[Night]
    recent: list[Night]
    triage: Triage
    worlds: list[Row]
    cells: list[Row]
    trends: dict[str, Markup]
    sightings: dict[str, Sighting]

    @property
    def latest(self) -> Night:
        return self.nights[-1]

    def address(self, cell: str) -> str:
        """Return the place of a cell on the page of the last run that had it, below the site's folder."""
        return f"{self.sightings[cell].night.page}#{pages.anchor(cell)}"


def _index(lineages: list[_Lineage]) -> dict[str, list[object]]:
    return cell_index((lineage.name, lineage.latest, lineage.sightings) for lineage in lineages)


def _slug(name: str) -> str:
    """Return a file name that stays the same from night to night: the name itself, where that is safe anywhere."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,60}", name):
        return name
    return f"{re.sub('[^a-z0-9]+', '-', name.lower())[:40].strip('-') or 'run'}-{pages.anchor(name)}"


def _write_run(entry: Entry, record: RunRecord, triage: Triage, budget: run_page.Budget, out: Path) -> None:
    evidence = read_evidence(record.results, entry.folder)
    page = run_page.render(record, triage, evidence, in_dashboard=True, budget=budget)
    site.run_folder(out, entry).write({**evidence, "index.html": page})


def _follow(archive: Archive, name: str, entries: list[Entry], out: Path) -> _Lineage | None:
    """Write the page of each of a lineage's runs, and its badge. Return None if none could be read."""
    tracker, history = Tracker(), History()
    for entry, record in archive.records(entries):
        triage = tracker.add(record)
        if entry is not entries[-1]:
            _write_run(entry, record, triage, run_page.PAST, out)
        history.add(record, triage, f"run/{entry.folder.name}/index.html")
    if not history.nights:
        return None
    _write_run(entry, record, triage, run_page.FRESH, out)  # the last that could be read
    slug = _slug(name)
    endpoint, picture = badge.render_endpoint(record, triage), badge.render_picture(record, triage)
    Folder(out).write({f"badge/{slug}.json": endpoint, f"badge/{slug}.svg": picture})
    grid = history.worlds(), history.troubled_cells()
    return _Lineage(name, slug, history.nights, history.recent(), triage, *grid, history.trends(), history.sightings)


def _write(archive: Archive, out: Path, now: datetime, stale_after: timedelta) -> int:
    entries = archive.lineages()
    all_entries = [entry for own in entries.values() for entry in own]
    site.claim(out, map(_slug, entries), all_entries)
    lineages = [found for name, own in entries.items() if (found := _follow(archive, name, own, out))]
    if not lineages:
        raise UsageError("\n  ".join([f"{archive.folder}: the archive holds no readable run.", *archive.problems[:20]]))
    lineages.sort(key=lambda lineage: (not lineage.latest.regressions, WORST_FIRST.index(lineage.latest.top.verdict)))
    shared = {"now": now, "stale_after": stale_after}
    for lineage in lineages:
        page = pages.render("history.html", lineage=lineage, index=_index([lineage]), **shared)
        Folder(out).write({f"history/{lineage.slug}.html": page})
    told = lineages[:_MOST_LINEAGES]
    front = pages.render(
        "dashboard.html",
        lineages=lineages,
        told=told,
        index=_index(lineages),
        most_rows=min(40, _MOST_FRONT_ROWS // len(told) // 2),
        unreadable=archive.problems,
        **shared,
    )
    Folder(out).write({"index.html": front})
    site.sweep(out, [lineage.slug for lineage in lineages], all_entries)
    return sum(len(lineage.nights) for lineage in lineages)


def write_dashboard(archive: Archive, out: Path, *, now: datetime, stale_after: timedelta) -> int:
    """Write the site to `out`, drop what it had of pruned runs, and return the number of runs shown."""
    try:
        return _write(archive, out, now, stale_after)
    except OSError as error:
        raise UsageError(f"{error.filename or out}: cannot write the dashboard: {error.strerror}") from error
