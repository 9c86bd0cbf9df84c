"""Every check that a matrix can hold: those on targets, and the one on notebooks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvproof.matrix import notebooks, values
from kvproof.matrix.patterns import check_matches


class Entry(NamedTuple):
    id: str
    invariants: tuple[str, ...]
    summary: str
    contract: str


def all_checks() -> dict[str, Entry]:
    from kvproof.checks.catalogue import CHECKS

    entries = [Entry(check.id, tuple(check.invariants), check.summary, check.contract) for check in CHECKS.values()]
    entries.append(Entry(notebooks.CHECK, (), notebooks.SUMMARY, notebooks.CONTRACT))
    return {entry.id: entry for entry in entries}


def without_variant(pattern: str) -> str:
    return re.sub(r"\[[^\[\]]*\]", "", pattern.removeprefix("!"))


def checks_matching(pattern: str, place: str) -> list[Entry]:
    """Return the checks that a pattern covers, whatever its variant. Raises `UsageError` if there is none."""
    checks, stem = all_checks(), without_variant(pattern)
    if found := [entry for entry in checks.values() if check_matches(stem, entry.id)]:
        return found
    families: Iterable[str] = (name.partition(".")[0] + ".*" * ("." in stem) for name in checks)
    raise values.unknown(place, "check", stem, [*checks, *families])


def check_patterns(value: object, place: str) -> tuple[str, ...]:
    """Read a list of patterns, each of which covers a check that exists."""
    found = values.patterns(value, place, may_exclude=True)
    for pattern in found:
        checks_matching(pattern, place)
    return found
