"""Known failures: cells that the config expects to fail, for a stated cause and reason."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from kvproof.config.patterns import matches
from kvproof.config.values import fold
from kvproof.model.record import Result


class KnownFailure(Struct, frozen=True, kw_only=True):
    cells: tuple[str, ...]
    cause: tuple[str, ...]
    reason: str
    intermittent: bool = False

    def covers(self, cell_id: str) -> bool:
        return any(matches(pattern, cell_id) for pattern in self.cells)


def apply_known(result: Result, entries: Sequence[KnownFailure]) -> Result:
    """Turn a `fail` into `known` if each cause that it showed is listed for its cell. Give a listed `pass` a notice."""
    listed = [entry for entry in entries if entry.covers(result.id)]
    if result.verdict == "pass" and (steady := [entry for entry in listed if not entry.intermittent]):
        notice = f"Listed as a known failure ({', '.join(steady[0].cause)}), but it passed: drop or narrow the entry."
        return replace(result, notice=notice)
    if result.verdict != "fail" or not listed:
        return result
    reasons = {fold(cause): entry.reason for entry in reversed(listed) for cause in entry.cause}
    shown = [result.cause or "", *(play for play in result.plays if play != "pass")]
    if other := [cause for cause in shown if fold(cause) not in reasons]:
        causes = ", ".join(cause for entry in listed for cause in entry.cause)
        return replace(result, notice=f"Listed as a known failure ({causes}), but it failed with {other[0]}.")
    return replace(result, verdict="known", notice=reasons[fold(shown[0])])
