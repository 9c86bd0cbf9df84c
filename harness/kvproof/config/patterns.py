"""Patterns over the ids of checks and cells.

`*` is any text, `?` one character and `{a,b}` a choice. Square brackets stand for themselves, since variants are
written in them, and a pattern that names no variant covers them all. Letter case is ignored.
"""

import fnmatch
import functools
import re
from collections.abc import Sequence

from kvproof.model.cell import Cell

_MAX_ALTERNATIVES = 1000


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons and spaces, except within brackets or braces."""
    return re.findall(r"(?:\[[^\[\]]*\]|\{[^{}]*\}|[^,;\s])+", text)


def _alternatives(pattern: str) -> list[str]:
    found = [""]
    for position, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        choices = [choice.strip() for choice in part.split(",")] if position % 2 else [part]
        if len(found) * len(choices) > _MAX_ALTERNATIVES:
            raise ValueError(f"its braces make over {_MAX_ALTERNATIVES} alternatives")
        found = [start + choice for start in found for choice in choices]
    return found


@functools.cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Return an expression for `match`. Raises `ValueError` if the pattern is malformed."""
    expressions = []
    for text in _alternatives(re.sub(r"\s*,\s*", ",", pattern)):
        if "{" in text or "}" in text or text.count("[") != text.count("]"):
            raise ValueError("its brackets or braces do not pair up")
        forms = [text.removesuffix("[]")] if "[" in text else [text, f"{text}[*]"]
        if text.endswith("[*]"):
            forms.append(text.removesuffix("[*]"))
        expressions += [fnmatch.translate(form.replace("[", "[[]")) for form in forms]
    return re.compile("|".join(expressions), re.IGNORECASE)


def matches(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).match(text) is not None


def check_matches(pattern: str, label: str) -> bool:
    """Say whether a pattern, or a family's bare name, covers `check` or `check[variant]`."""
    return matches(pattern, label) or matches(pattern, label.partition(".")[0])


def is_chosen(patterns: Sequence[str], label: str) -> bool:
    """Say whether a list of check patterns takes this one. Those with a leading `!` exclude, whatever the order."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    if any(check_matches(pattern[1:], label) for pattern in patterns if pattern.startswith("!")):
        return False
    return not wanted or any(check_matches(pattern, label) for pattern in wanted)


def label_of(cell: Cell) -> str:
    """Return the last part of a cell's id: `check` or `check[variant]`."""
    return f"{cell.check}[{cell.variant}]" if cell.variant else cell.check
