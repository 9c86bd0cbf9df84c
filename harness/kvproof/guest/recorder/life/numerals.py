"""Finds the numbers in a line of text."""

from __future__ import annotations

import math
import re

from kvproof.guest.protocol.life import Figure

_NOISE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\d{4}-\d\d-\d\d|(?<![\w@])\d+:\d\d(:\d\d)?([.,]\d+)?|[\u2500-\u259f]")
_NUMBER = re.compile(r"(?<![\w.])-?(?:(\d+)(?:\.(\d*))?(?:[eE]([-+]?\d{1,3}))?|(?:nan|inf)\b)")
_MOST_CHARACTERS = 2000


def figures_in(line: str, site: str) -> list[Figure]:
    """Colours, boxes, dates and times of day are left out."""
    text = _NOISE.sub(" ", line[:_MOST_CHARACTERS])
    name = " ".join(_NUMBER.sub(" # ", text).split())
    figures = []
    for position, found in enumerate(_NUMBER.finditer(text)):
        digits, decimals, exponent = found.groups()
        unit = float(f"1e{int(exponent or 0) - len(decimals or '')}") if digits else 0.0
        is_whole = bool(digits) and not decimals and exponent is None
        figures.append(Figure(name, float(found[0]), site, position, unit if math.isfinite(unit) else 0.0, is_whole))
    return figures
