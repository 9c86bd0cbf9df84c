"""Values as people write them, in a config or after a flag.

Each reader takes the value and its place, and raises `UsageError` with that place if it cannot make sense of it.
"""

import difflib
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kvproof.config.patterns import compile_pattern, split_list
from kvproof.model.errors import UsageError

Reader = Callable[[object, str], Any]

MAX_SEED = 2**63 - 1
_MAX_DEADLINE_S = 86_400
_MOST_NAMES_SHOWN = 20


def wrong(place: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{place}: {reprlib.repr(value)} is not {wanted}")


def unknown(place: str, what: str, name: str, valid: Iterable[str]) -> UsageError:
    """Return the error for a name that does not exist, with the nearest that does."""
    names = list(dict.fromkeys(valid))
    message = f"{place}: there is no {what} {name[:100]!r}."
    if nearest := difflib.get_close_matches(name[:100].lower(), names, n=1, cutoff=0.4):
        message += f" Did you mean {nearest[0]!r}?"
    if 0 < len(names) <= _MOST_NAMES_SHOWN:
        message += f" The choices are {', '.join(names)}."
    return UsageError(message)


def fold(name: str) -> str:
    """Return a name with its letter case and its choice of hyphen or underscore taken out."""
    return name.strip().casefold().replace("-", "_")


def one_of(name: str, place: str, what: str, valid: Iterable[str]) -> str:
    """Return the valid name that `name` spells."""
    names = list(valid)
    for candidate in sorted(names, key=lambda candidate: candidate != name):
        if fold(candidate) == fold(name):
            return candidate
    raise unknown(place, what, name, names)


def table(value: object, place: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise wrong(place, value, "a table")
    return value


def fields(value: object, place: str, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Read each key of a table with its reader. `place` ends with the separator that a key follows."""
    found: dict[str, Any] = {}
    for written, item in table(value, place.rstrip(".: ")).items():
        key = one_of(written, place.rstrip(".: "), "key", readers)
        if key in found:
            raise UsageError(f"{place}{written}: `{key}` is given twice")
        found[key] = readers[key](item, f"{place}{written}")
    return found


def text(value: object, place: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise wrong(place, value, "a text in quotes, with something in it")
    return value.strip()


def listed(value: object) -> list[object]:
    """Take a lone value for a list of one."""
    return value if isinstance(value, list) else [value]


def texts(value: object, place: str) -> tuple[str, ...]:
    """Read a list of texts, or a lone one."""
    return tuple(text(item, place) for item in listed(value))


def names(value: object, place: str) -> tuple[str, ...]:
    """Read at least one name, from a list or from one text with separators."""
    found = tuple(dict.fromkeys(name for item in texts(value, place) for name in split_list(item)))
    if not found:
        raise UsageError(f"{place}: the list is empty")
    return found


def patterns(value: object, place: str, *, may_exclude: bool = False) -> tuple[str, ...]:
    found = names(value, place)
    for pattern in found:
        if pattern.startswith("!") and not may_exclude:
            raise UsageError(f"{place}: {reprlib.repr(pattern)}: `!` leaves out checks only. Here, name what is meant.")
        try:
            compile_pattern(pattern.removeprefix("!"))
        except ValueError as error:
            raise UsageError(f"{place}: {reprlib.repr(pattern)} is not a pattern: {error}") from None
    return found


def switch(value: object, place: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise wrong(place, value, "true or false")
    return word in ("true", "yes", "1")


def whole_number(value: object, place: str, *, least: int = 0, most: int = MAX_SEED) -> int:
    spelled = re.fullmatch(r"\s*\+?(\d{1,30})(\.0)?\s*", str(value))
    if not spelled or not least <= int(spelled[1]) <= most:
        raise wrong(place, value, f"a whole number from {least} to {most}")
    return int(spelled[1])


def counts(value: object, place: str, *, most: int) -> tuple[int, ...]:
    """Read at least one count: `[1, 2]`, `2`, `"1, 2,4"` or `"1-4"`."""
    found: set[int] = set()
    for item in listed(value):
        closed_up = re.sub(r"(?<=\d)\s*(-|\N{EN DASH}|\.\.)\s*(?=\d)", "..", str(item)).strip().strip("[]")
        for part in split_list(closed_up):
            first, last = (whole_number(end, place, least=1, most=most) for end in _ends(part))
            if first > last:
                raise wrong(place, item, "a rising range")
            found.update(range(first, last + 1))
    if not found:
        raise UsageError(f"{place}: the list is empty")
    return tuple(sorted(found))


def _ends(part: str) -> tuple[str, str]:
    first, dots, last = part.partition("..")
    return first, last if dots else first


def seconds(value: object, place: str) -> float:
    spelled = re.fullmatch(r"\s*(\d+(\.\d+)?)\s*s?\s*", str(value))
    if not spelled or not 0 < float(spelled[1]) <= _MAX_DEADLINE_S:
        raise wrong(place, value, f"a number of seconds above 0 and up to {_MAX_DEADLINE_S}")
    return float(spelled[1])
