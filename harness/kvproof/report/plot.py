"""Line charts as inline SVG. They are drawn with attributes alone, so they read where style sheets are blocked."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from markupsafe import Markup, escape

from kvproof.model.record import Series
from kvproof.report.text import one_line

_WIDTH, _HEIGHT = 360, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 350, 26, 126
_MOST_POINTS = 400
_MOST_MARKERS = 16
_CHARACTER_WIDTH = 6.5
_LEAST_VISIBLE_SHARE = 0.05  # of a chart's height

RED, BLUE, GREEN, PURPLE = "#e5484d", "#3b82f6", "#2da44e", "#a371f7"


@dataclass(frozen=True)
class Line:
    name: str
    values: Sequence[float | None]
    colour: str
    dashed: bool = False


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    span = high / 2 - low / 2  # halves, since the span of two finite floats can overflow
    return lambda value: start + (end - start) * ((value / 2 - low / 2) / span if span else 0.5)


def _tell_apart(low: float, high: float) -> tuple[str, str]:
    """Return both numbers with as few digits as show that they differ, and at least four."""
    digits = next((digits for digits in range(4, 18) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 4)
    return f"{low:.{digits}g}", f"{high:.{digits}g}"


def _text(x: float, y: float, content: str, anchor: str, *, room: int = _WIDTH) -> str:
    squeeze = f' textLength="{room}" lengthAdjust="spacingAndGlyphs"' if len(content) * _CHARACTER_WIDTH > room else ""
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{squeeze}>{escape(content)}</text>'


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keep the highest and lowest point of each stretch, so that no spike is lost."""
    stretch = math.ceil(2 * len(points) / _MOST_POINTS)
    if stretch <= 2:
        return points
    stretches = (points[start : start + stretch] for start in range(0, len(points), stretch))
    return [point for part in stretches for point in sorted(pick(part, key=lambda p: p[1]) for pick in (min, max))]


def _stroke(line: Line) -> str:
    return f'fill="none" stroke="{line.colour}" stroke-width="2"' + (' stroke-dasharray="5 4"' if line.dashed else "")


def _draw(line: Line, points: list[tuple[float, float | None]]) -> Iterator[str]:
    runs = [
        [(x, y) for x, y in run if y is not None]
        for missing, run in groupby(points, key=lambda point: point[1] is None)
        if not missing
    ]
    path = "".join("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in _thinned(run)) for run in runs[:_MOST_POINTS])
    yield f'<path d="{path}" {_stroke(line)} stroke-linejoin="round"/>'
    paint = f'r="4.5" fill="none" stroke="{line.colour}"' if line.dashed else f'r="2.5" fill="{line.colour}"'
    if len(points) <= _MOST_MARKERS:
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" {paint}/>' for run in runs for x, y in run)
    for x in sorted({round(x) for x, y in points if y is None}):
        yield f'<path d="M{x - 3} {_BOTTOM - 3}l6 6m0 -6l-6 6" fill="none" stroke="{line.colour}" stroke-width="1.5"/>'


def _axis(ticks: Mapping[float, str], across: Callable[[float], float]) -> Iterator[str]:
    """Label the first and the last tick, and those between that there is room for."""
    places = sorted(ticks)
    taken: list[tuple[float, float]] = []
    for place in [places[0], places[-1], *places[1:-1]]:
        x, half = across(place), len(ticks[place]) * _CHARACTER_WIDTH / 2 + 3
        middle = min(x, _WIDTH - half)
        if all(middle + half <= left or right <= middle - half for left, right in taken):
            taken.append((middle - half, middle + half))
            yield f'<path d="M{x:.1f} {_BOTTOM}v4" stroke="#888"/>{_text(middle, _HEIGHT - 8, ticks[place], "middle")}'


def chart(
    label: str, xs: Sequence[float], lines: Sequence[Line], *, ticks: Mapping[float, str], from_zero: bool = False
) -> Markup:
    """Draw lines over `xs`, some of which `ticks` labels. A cross on the axis marks a missing value."""
    columns = [[v if v is not None and math.isfinite(v) else None for v in line.values] for line in lines]
    values = [value for column in columns for value in column if value is not None] or [0.0]
    low, high = (0.0, max(values) or 1.0) if from_zero else (min(values), max(values))
    across, up = _scale(min(xs), max(xs), _LEFT + 8, _RIGHT - 8), _scale(low, high, _BOTTOM - 8, _TOP + 4)
    parts = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888"/>']
    for value, text in dict(zip((low, high), _tell_apart(low, high), strict=True)).items():
        parts.append(f'<path d="M{_LEFT} {up(value):.1f}H{_RIGHT}" stroke="#888" stroke-opacity=".25"/>')
        parts.append(_text(_LEFT - 6, up(value) + 4, text, "end", room=_LEFT - 6))
    parts += _axis(ticks, across)
    legend_x = _LEFT
    for line, column in zip(lines, columns, strict=True):
        parts += _draw(line, [(across(x), None if y is None else up(y)) for x, y in zip(xs, column, strict=False)])
        parts.append(f'<path d="M{legend_x} 11h23" {_stroke(line)}/>{_text(legend_x + 28, 15, line.name, "start")}')
        legend_x += 46 + 7 * len(line.name)
    return Markup(
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" role="img" font-size="11" '
        f'fill="currentColor" aria-label="{escape(one_line(label))}">{"".join(parts)}</svg>'
    )


def _hidden_gap(series: Series) -> list[float | None]:
    """Return actual minus expected, if they differ by too little for their lines to separate; else nothing."""
    pairs = list(zip(series.seen, series.due, strict=False))
    gaps = [None if seen is None or due is None else seen - due for seen, due in pairs]
    values = [value for pair in pairs for value in pair if value is not None]
    widest = max((abs(gap) for gap in gaps if gap is not None), default=0)
    return gaps if widest and widest / 2 < _LEAST_VISIBLE_SHARE * (max(values) / 2 - min(values) / 2) else []


def actual_against_expected(series: Series) -> Markup:
    if not series.steps:
        return Markup()
    lines = [Line("expected", series.due, BLUE, dashed=True), Line("actual", series.seen, RED)]
    ends = min(series.steps), max(series.steps)
    ticks: dict[float, str] = {step: f"step {step}" if step in ends else str(step) for step in series.steps}
    charts = chart(f"{series.label}: actual against expected", series.steps, lines, ticks=ticks)
    if gaps := _hidden_gap(series):
        charts += chart(
            f"{series.label}: actual minus expected", series.steps, [Line("actual - expected", gaps, RED)], ticks=ticks
        )
    return charts
