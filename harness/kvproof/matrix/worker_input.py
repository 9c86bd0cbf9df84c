"""What a controller hands to each worker, and how both tell which plan a file or a test belongs to."""

from collections.abc import Iterable
from pathlib import PurePath

from msgspec import Struct

from kvproof.matrix.plan import Plan

REPORT_ATTRIBUTE = "kvproof_outcome"  # on a test's report: an Outcome as ASCII JSON, which always survives xdist


class WorkerInput(Struct, kw_only=True):
    plans: dict[str, Plan | str]  # by the config's path on the controller; a text says why there is no plan
    whole_session: bool  # `kvproof run`: collect the one plan, and no files
    remote: bool = False
    start: str = ""  # the controller's current folder


def nearest_path(path: PurePath, known: Iterable[str]) -> str | None:
    """Return the known path that ends most like this one. A remote worker has the same files below another root."""

    def likeness(other: str) -> int:
        pairs = zip(reversed(path.parts), reversed(PurePath(other).parts), strict=False)
        return next((depth for depth, (ours, theirs) in enumerate(pairs) if ours != theirs), len(path.parts))

    return max(known, key=likeness, default=None)
