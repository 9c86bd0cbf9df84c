"""What the dashboard's filter searches: every cell of some lineages, as it was in the last run that had it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import count

from kvproof.model.record import WORST_FIRST
from kvproof.report import pages
from kvproof.report.history import Night, Sighting
from kvproof.report.text import minute, one_line, printable


def _numbering() -> defaultdict[Hashable, int]:
    return defaultdict(count().__next__)


def cell_index(lineages: Iterable[tuple[str, Night, dict[str, Sighting]]]) -> dict[str, list[object]]:
    """Return the index that page.js reads: the latest runs' cells first, and of those the worst.

    Cells share their worlds, checks and outcomes, so each of these is given once, and a cell has their numbers.
    """
    worlds, checks, outcomes = _numbering(), _numbering(), _numbering()
    cells: list[tuple[tuple[bool, int], object]] = []
    for name, latest, sightings in lineages:
        for cell, seen in sightings.items():
            world, slash, check = printable(cell).rpartition("/")
            past = seen.night is not latest
            when = ("last seen " if past else "") + minute(seen.night.run.started_at)
            cause, lineage = one_line(seen.cause, 200), one_line(name, 100)
            outcome = seen.verdict, pages.SIGNS[seen.verdict], cause, lineage, when, seen.night.page
            entry = worlds[world + slash], checks[check], outcomes[outcome], pages.anchor(cell)
            cells.append(((past, WORST_FIRST.index(seen.verdict)), entry))
    cells.sort(key=lambda cell: cell[0])
    return {"worlds": [*worlds], "checks": [*checks], "outcomes": [*outcomes], "cells": [entry for _, entry in cells]}
