"""Finds the step at which a learning rate has finished its decay."""

import math
from collections.abc import Sequence
from itertools import pairwise

from kvproof.guest.protocol.schedules import Forecast
from kvproof.script.recording import Trace

_FEWEST_FALLS = 4  # in a row; fewer are a stair, which says nothing about the length of the run
_FARTHEST = 1e9  # in strides


def _power_end(rates: Sequence[float], tolerance: float) -> float | None:
    """Fit `a * (end - x)**p` to three of five rates, and test it on the other two."""
    wanted = math.log(rates[0] / rates[2]) / math.log(rates[2] / rates[4])
    low, high = 4.0, _FARTHEST
    for _ in range(100):
        end = math.sqrt(low * high)
        if end <= 4 or math.log1p(-2 / end) / math.log1p(-2 / (end - 2)) < wanted:
            low = end
        else:
            high = end
    power = math.log(rates[2] / rates[0]) / math.log1p(-2 / high)
    fits = all(abs(rates[0] * math.exp(power * math.log1p(-at / high)) - rates[at]) <= tolerance for at in (1, 3))
    return high if fits and high < _FARTHEST / 2 else None


def _cosine_end(rates: Sequence[float], tolerance: float) -> float | None:
    """Fit `a + b * cos(w * x + c)` to four of five rates, and test it on the last. Its falls follow a sine."""
    first, second, third, fourth = (earlier - later for earlier, later in pairwise(rates))
    cosine = (first + third) / (2 * second)
    if not 0 < cosine < 1 - 1e-12 or abs(2 * cosine * third - second - fourth) > tolerance:
        return None
    turn = math.acos(cosine)
    return 1.5 + (math.pi - math.atan2(2 * math.sin(turn) * second, third - first)) / turn


def _extrapolated_end(rates: Sequence[float]) -> float | None:
    """Continue falling rates that are exactly a line, a power or a cosine."""
    stride = (len(rates) - 1) // 4
    start = len(rates) - 1 - 4 * stride
    five = rates[start::stride]
    tolerance = min(1e-10 * five[0], 1e-6 * (five[0] - five[-1]))
    end = _power_end(five, tolerance) or _cosine_end(five, tolerance)
    return start + stride * end if end else None


def end_of(rates: Sequence[float], *, exhausted: bool = False) -> float | None:
    """Return after how many steps the rates first reach the bottom of a steady fall to half or less."""
    top = 0
    for step, rate in enumerate(rates):
        last = step + 1 == len(rates)
        if not last and rate > max(0, rates[step + 1]) and math.isfinite(rate):
            continue
        if step - top >= _FEWEST_FALLS:
            if last and rate > 0 and not exhausted:
                end = _extrapolated_end(rates[top:])
                return top + end if end else None
            if rate <= rates[top] / 2:
                return step
        top = step + 1
    return None


def end_in(trace: Trace, optimizer: int, limit: int | None = None) -> float | None:
    """Find the end of an optimizer's decay, in its forecast if the steps that followed bear that out."""
    steps = [step for step in trace.steps[:limit] if step.optimizer == optimizer]
    rates = [sum(rate or 0.0 for rate in step.rates) for step in steps]
    for taken, step in enumerate(steps, 1):
        for forecast in step.of(Forecast):
            if len(forecast.rates) > len(rates) - taken and all(map(math.isclose, forecast.rates, rates[taken:])):
                return end_of([*rates[:taken], *forecast.rates], exhausted=forecast.exhausted)
    return end_of(rates)
