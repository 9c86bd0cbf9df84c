"""What a judge says."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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
    verdict: Literal["pass", "fail", "warn", "skip", "error"]
    cause: str | None
    message: str
    where: str = ""
    seen: str = ""
    due: str = ""
    pattern: str = ""
    series: Series | None = None
    output: str = ""
    note: str = ""  # what the judge did not reach, for the end of the report


class NeedsSolos(Exception):
    """The judge cannot tell without a replay of each rank's samples by themselves."""


def passed(message: str, *, note: str = "") -> Finding:
    return Finding("pass", None, message, note=note)


def skipped(reason: str) -> Finding:
    return Finding("skip", None, reason)


def place(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def some(names: Iterable[object], limit: int = 4) -> str:
    listed = list(map(str, names))
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
