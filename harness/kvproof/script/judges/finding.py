"""What a judge says: findings, a `Pass` for what it compared, and notes. Saying nothing is no pass."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvproof.checks.causes import INTENDABLE
from kvproof.model.finding import Finding as Finding
from kvproof.model.passing import Pass

CAUSES = INTENDABLE  # tests/release pins them from here


@dataclass(frozen=True)
class Note:
    """What a judge did not reach, for the end of the report."""

    text: str


Outcome = Finding | Pass | Note


class NeedsMore(Exception):
    """The judge cannot tell unless the script runs again."""


class NeedsRankReplays(NeedsMore):
    """It needs a replay of each rank's samples by themselves."""


class NeedsPatience(NeedsMore):
    """It needs the samples of an epoch to be read at length."""


def skipped(reason: str) -> Finding:
    """The script has nothing for the check to judge, such as a second epoch. It may still exit with 0."""
    return Finding("skip", None, reason)


def unjudged(what: str, reason: str, *, output: str = "") -> Finding:
    """There is something to judge, and kvproof could not. That is an `error`, unless the run fails anyway."""
    return Finding("error", f"{what}-not-judged", reason, output=output, unjudged=True)


def place(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def some(names: Iterable[object], limit: int = 4) -> str:
    listed = list(map(str, names))
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
