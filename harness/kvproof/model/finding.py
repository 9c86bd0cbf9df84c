"""What a judge of either flow says when it has no pass to give. Only `with_finding` turns one into a verdict."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from kvproof.model.record import Result, Series


@dataclass(frozen=True)
class Finding:
    verdict: Literal["fail", "warn", "skip", "error"]
    cause: str | None  # one of `checks/causes.py`; a skip may have none
    message: str
    where: str = ""
    seen: str = ""  # the actual value
    due: str = ""  # the expected one
    pattern: str = ""
    series: Series | None = None
    output: str = ""
    unjudged: bool = False  # it leaves open what the check should have settled
    follows: bool = False  # it may be a consequence of the judge's earlier findings


def with_finding(result: Result, finding: Finding) -> Result:
    """Return `result`, which has a cell's coordinates, with the finding's verdict and evidence."""
    return replace(
        result,
        verdict=finding.verdict,
        cause=finding.cause,
        message=finding.message,
        where=finding.where,
        seen=finding.seen,
        due=finding.due,
        pattern=finding.pattern,
        series=finding.series,
        output=finding.output,
    )
