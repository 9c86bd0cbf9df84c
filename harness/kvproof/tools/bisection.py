"""Finds the release of a package at which some cells change between passing and failing."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kvproof.config import values
from kvproof.config.targets import TargetSpec
from kvproof.execution import environments, processes
from kvproof.model.errors import CannotTell, UsageError
from kvproof.model.record import Result

_INDEX_TIMEOUT_S = 300

Results = dict[str, Result]  # by cell id


class Change(NamedTuple):
    kind: Literal["broke", "was fixed"]
    before: str  # the last release that was seen to be like the oldest
    after: str  # the first that was seen to be like the newest
    untested: list[str]  # releases between the two, which could not be judged
    failures: list[Result]  # the cells that change there, as they fail on one side of it
    others: list[Result]  # the other cells that differ between the ends


def read_release(value: object, place: str) -> Version:
    try:
        return Version(values.text(value, place))
    except InvalidVersion:
        raise values.wrong(place, value, "a release such as 1.4.1") from None


def published_releases(package: str, python_version: str) -> list[Version]:
    """Ask pip for the final releases that this Python can install."""
    python = environments.build([], python_version=python_version or None)
    command = [str(python), "-m", "pip", "index", "versions", "--disable-pip-version-check", "--no-input", package]
    _, output = processes.run(command, timeout_s=_INDEX_TIMEOUT_S, env=environments.isolated_variables())
    if not (listed := re.search(r"^Available versions: (.+)$", output, re.MULTILINE)):
        raise CannotTell(f"pip lists no release of {package}. Name them with --releases.\n{output[-1000:]}")
    return [Version(release) for release in listed[1].split(",")]


def releases_between(oldest: Version, newest: Version, candidates: Sequence[Version]) -> list[str]:
    if oldest >= newest:
        raise UsageError(f"OLD must come before NEW, and {oldest} does not come before {newest}")
    return [str(release) for release in sorted({oldest, newest, *candidates}) if oldest <= release <= newest]


def pinned(spec: TargetSpec, package: str, release: str) -> TargetSpec:
    """Return the target with this release in place of whichever it had."""
    extras = ""

    def others(requirements: tuple[str, ...]) -> tuple[str, ...]:
        nonlocal extras
        kept = []
        for item in requirements:
            try:
                parsed = Requirement(item)
            except InvalidRequirement:
                parsed = None
            if parsed is None or canonicalize_name(parsed.name) != canonicalize_name(package):
                kept.append(item)
            elif parsed.extras:
                extras = f"[{','.join(sorted(parsed.extras))}]"
        return tuple(kept)

    base, rest = others(spec.base_requirements), others(spec.requirements)
    requirements = (f"{package}{extras}=={release}", *rest)
    return replace(spec, target=replace(spec.target, python=""), requirements=requirements, base_requirements=base)


def _fails(result: Result | None) -> bool:
    return result is not None and result.verdict in ("fail", "known")


def _passes(result: Result | None) -> bool:
    return result is not None and result.verdict == "pass"


def _alike(results: Results, failures: list[Result]) -> list[Result]:
    """Return a release's results that fail as these do."""
    causes = {failure.id: failure.cause for failure in failures}
    return [result for result in results.values() if _fails(result) and causes.get(result.id) == result.cause]


def _first_judged(releases: Sequence[str], judge: Callable[[str], Results]) -> tuple[str, Results]:
    for release in releases:
        results = judge(release)
        if any(_fails(result) or _passes(result) for result in results.values()):
            return release, results
    raise CannotTell("fewer than two of these releases could be judged")


def find_change(releases: Sequence[str], judge: Callable[[str], Results]) -> Change:
    """Bisect releases, given oldest first. `judge` is called once at most for each.

    It follows the cells that fail at one end and pass at the other, so a failure of another kind does not mislead it.
    Raises `CannotTell` if there is no such cell.
    """
    oldest, old = _first_judged(releases, judge)
    newest, new = _first_judged(releases[: releases.index(oldest) : -1], judge)
    broken = [result for result in new.values() if _fails(result) and _passes(old.get(result.id))]
    fixed = [result for result in old.values() if _fails(result) and _passes(new.get(result.id))]
    if not (failures := broken or fixed):
        raise CannotTell(f"no cell passes on one of {oldest} and {newest} and fails on the other")
    low, high = releases.index(oldest), releases.index(newest)
    unjudged: set[int] = set()
    nearest = failures  # as they are on the failing side of what is left to search
    while candidates := [index for index in range(low + 1, high) if index not in unjudged]:
        middle = candidates[len(candidates) // 2]
        results = judge(releases[middle])
        failing = _alike(results, failures)
        nearest = failing or nearest
        if not failing and not all(_passes(results.get(failure.id)) for failure in failures):
            unjudged.add(middle)
        elif bool(failing) == bool(broken):
            high = middle
        else:
            low = middle
    kind: Literal["broke", "was fixed"] = "broke" if broken else "was fixed"
    explained = {result.id for result in nearest}
    others = [result for result in broken + fixed if result.id not in explained]
    return Change(kind, releases[low], releases[high], list(releases[low + 1 : high]), nearest, others)
