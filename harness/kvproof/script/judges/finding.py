"""What a judge says: findings, a `Pass` for what it compared, and notes. Saying nothing is no pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kvproof.model.passing import Pass
from kvproof.model.record import Series

# The causes of a `fail` or a `warn`, any of which can be listed as intended. docs/script.md explains each.
CAUSES = (
    "crash",
    "hang",
    "uneven-epochs",
    "repeated-init",
    "start-apart",
    "weights-drift",
    "state-drift",
    "learning-rate-drift",
    "step-skipped",
    "missing-reduction",
    "doubled-reduction",
    "gradient-factor",
    "mean-of-means",
    "wrong-weighting",
    "partial-clipping",
    "clipping-differs",
    "gradient-differs",
    "summed-loss",
    "class-weighted-loss",
    "batch-coupled-loss",
    "compressed-gradient",
    "schedule-pace",
    "samples-repeated",
    "samples-dropped",
    "same-order",
)


@dataclass(frozen=True)
class Finding:
    verdict: Literal["fail", "warn", "skip", "error"]
    cause: str | None
    message: str
    where: str = ""
    seen: str = ""
    due: str = ""
    pattern: str = ""
    series: Series | None = None
    output: str = ""
    unjudged: bool = False  # it leaves open what the check should have settled
    follows: bool = False  # it may be a consequence of the judge's earlier findings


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
