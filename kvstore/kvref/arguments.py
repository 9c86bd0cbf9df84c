"""Checks of scalar arguments. Each returns a plain Python value or raises `ArgumentError`."""

import difflib
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from kvref.errors import ArgumentError

# The built-in types come first, since asking an abstract class is slow.
_WHOLE = (int, numbers.Integral)
_REAL = (float, int, numbers.Real)


def integer(name: str, value: object, *, least: int = 0, most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, _WHOLE) or not least <= int(value) <= most:
        upper = "" if most == 2**62 else f" and at most {most}"
        raise ArgumentError(f"{name} must be a whole number of at least {least}{upper}, not {value!r:.60}.")
    return int(value)


def real(name: str, value: object, *, least: float = -math.inf, below: float = math.inf) -> float:
    try:
        number = float(value) if isinstance(value, _REAL) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise ArgumentError(f"{name} must be a finite number, not {value!r:.60}.")
    if not least <= number < below:
        upper = "" if below == math.inf else f" and below {below}"
        raise ArgumentError(f"{name} must be at least {least}{upper}, not {value!r}.")
    return number


def positive(name: str, value: object, *, below: float = math.inf) -> float:
    number = real(name, value)
    if not 0 < number < below:
        upper = "" if below == math.inf else f" and below {below:g}"
        raise ArgumentError(f"{name} must be above 0{upper}, not {value!r}.")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r:.60}.")
    return value


def choice(name: str, value: object, known: Collection[str]) -> str:
    """Give the known word that `value` spells in any letter case."""
    by_lower = {word.lower(): word for word in known}
    if isinstance(value, str) and value.lower() in by_lower:
        return by_lower[value.lower()]
    near = difflib.get_close_matches(str(value)[:60].lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[near[0]]!r}?" if near else ""
    raise ArgumentError(f"Unknown {name} {value!r:.60}; choose from {', '.join(known)}.{hint}")


def options(name: str, given: Mapping[Any, Any], known: Collection[str]) -> dict[str, Any]:
    """Give the options under their known names, which they may spell in any letter case, but only once."""
    chosen = {}
    for spelling, value in given.items():
        if (option := choice(name, spelling, known)) in chosen:
            raise ArgumentError(f"The {name} {option} is given twice.")
        chosen[option] = value
    return chosen
