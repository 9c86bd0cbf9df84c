"""What passing cells compared, in words that every report shares."""

from collections import Counter
from collections.abc import Iterable

from kvproof.model.record import Result
from kvproof.report.text import counted


def compared(result: Result) -> str:
    """Return a pass's message, with its counts unless the message gives them. Release 1.0 may have neither."""
    counts = ", ".join(f"{kind}: {count}" for kind, count in result.compared.items())
    if counts in result.message:
        return result.message
    return f"{result.message} (compared {counts})" if result.message else f"compared {counts}"


def totals(results: Iterable[Result]) -> str:
    """Return how many values of each kind all passes compared, the commonest first. Empty if none recorded that."""
    kinds: Counter[str] = Counter()
    silent = 0
    for result in results:
        if result.verdict == "pass":
            silent += not result.compared
            for kind, count in result.compared.items():
                kinds[kind] += count
    words = ", ".join(f"{kind}: {count:,}" for kind, count in kinds.most_common())
    return f"{words}; not recorded for {counted(silent, 'passing cell')}" if words and silent else words
