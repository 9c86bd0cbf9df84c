"""Patterns that choose checks, read against the registry."""

import re
from collections.abc import Iterable

from kvproof.config import values
from kvproof.config.patterns import check_matches


def without_variant(pattern: str) -> str:
    return re.sub(r"\[[^\[\]]*\]", "", pattern.removeprefix("!"))


def checks_matching(pattern: str, place: str) -> list[str]:
    """Return the ids that a pattern covers, whatever its variant. Raises `UsageError` if there is none."""
    from kvproof.checks.registry import all_checks

    checks, stem = all_checks(), without_variant(pattern)
    if found := [check for check in checks if check_matches(stem, check)]:
        return found
    families: Iterable[str] = (name.partition(".")[0] + ".*" * ("." in stem) for name in checks)
    raise values.unknown(place, "check", stem, [*checks, *families])


def check_patterns(value: object, place: str) -> tuple[str, ...]:
    """Read a list of patterns, each of which covers a check that exists."""
    found = values.patterns(value, place, may_exclude=True)
    for pattern in found:
        checks_matching(pattern, place)
    return found
