"""Judges a store scenario."""

import math
from collections import Counter
from itertools import compress

import numpy as np

from kvproof.checks.controls import controlled_refusals
from kvproof.checks.evidence import BARRIERS, PULLED, REFUSALS, UNCHANGED, UPDATER_CALLS
from kvproof.checks.judges.compare import Array, mismatch, read_pattern, require_power, world_sizes
from kvproof.checks.judges.observations import CutShort, evidence, must_be_refused
from kvproof.guest.protocol import observations
from kvproof.guest.protocol.store_scenario import Barrier, Call, StoreScenario
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.record import Series
from kvproof.model.scenario import Play
from kvproof.oracle.store import Reading, StoreExpectations, interpret


def _series(history: History, expected: StoreExpectations, wrong: Reading, element: int) -> Series | None:
    points: dict[int, tuple[float | None, float]] = {}
    for (operation, rank), reading in expected.readings.items():
        actual = history.get(Place(operation, 0, rank, observations.VALUE))
        if (
            reading.about == wrong.about
            and actual is not None
            and min(actual.size, reading.expected.value.mid.size) > element
        ):
            value = float(actual.flat[element])
            if reading.round not in points or reading is wrong:
                finite = value if math.isfinite(value) else None
                points[reading.round] = finite, float(reading.expected.value.mid.flat[element])
    if len(points) < 2:
        return None
    label = f"element {element} of {wrong.about}"
    return Series(
        label, list(points), [actual for actual, _ in points.values()], [expected for _, expected in points.values()]
    )


def _with_absent_rows(actual: Array, rows: list[int], reading: Reading) -> Array | None:
    """Fill in rows that are left out and expected to be zero. Return None if the rows differ in any other way."""
    assert reading.rows is not None
    present, expected = np.isin(reading.rows, rows), reading.expected.value.mid
    if (
        list(compress(reading.rows, present)) != rows
        or expected[~present].any()
        or actual.shape != expected[present].shape
    ):
        return None
    whole = np.zeros(expected.shape, actual.dtype)
    whole[present] = actual
    return whole


def _judge_read(
    history: History, expected: StoreExpectations, operation: int, rank: int, sizes: dict[str, int]
) -> Finding | None:
    reading = expected.readings[operation, rank]
    where = f"round {reading.round}, {reading.about}" if reading.round else reading.about
    actual = evidence(history, Place(operation, 0, rank, observations.VALUE))
    if (
        reading.rows is not None
        and (rows := evidence(history, Place(operation, 0, rank, observations.ROWS))) != reading.rows
    ):
        whole = _with_absent_rows(actual, rows, reading)
        if whole is None:
            return Finding(
                "fail", "wrong-rows", f"{where} came back with other rows", where, str(rows), str(reading.rows)
            )
        actual = whole
    wrong = mismatch(actual, reading.expected.value)
    if wrong is None:
        return None
    if reading.key is None:
        cause, what = "buffer-changed", "was changed by the store"
    elif not np.isfinite(actual).all():
        cause, what = "non-finite", "is not finite"
    elif not reading.round:
        cause, what = "wrong-start", "is not the value that rank 0 initialised"
    elif reading.updated:
        cause, what = "wrong-update", "is not the updated value"
    else:
        cause, what = "wrong-sum", "is not the reduction of what was pushed"
    pattern = read_pattern(actual, reading.expected, sizes, updated=reading.updated)
    series = _series(history, expected, reading, wrong.element)
    return Finding(
        "fail", cause, f"{where} {what}: {wrong.extent}", where, wrong.actual, wrong.expected, pattern, series
    )


def _judge_barriers(scenario: StoreScenario, history: History) -> Finding | None:
    times = [
        [
            evidence(history, Place(index, 0, rank, observations.BARRIER))
            for index, op in enumerate(ops)
            if isinstance(op, Barrier)
        ]
        for rank, ops in enumerate(scenario.ranks)
    ]
    for number, barrier in enumerate(zip(*times, strict=False), 1):
        early = min(range(len(barrier)), key=lambda rank: barrier[rank].left)
        late = max(range(len(barrier)), key=lambda rank: barrier[rank].entered)
        if barrier[early].left < barrier[late].entered:
            message = f"rank {early} left barrier {number} before rank {late} had entered it"
            return Finding(
                "fail", "barrier-leaks", message, f"barrier {number}, rank {early}", "it went on", "it waits"
            )
    return None


def _judge_updater(scenario: StoreScenario, history: History, expected: StoreExpectations) -> Finding | None:
    calls = evidence(history, Place(len(scenario.ranks[0]), 0, 0, observations.UPDATER_CALLS))
    for number, call in enumerate(calls, 1):
        summed, stored = call.summed, call.stored
        if summed != stored:
            message = f"call {number} of the updater had the sum on {summed} and the stored value on {stored}"
            return Finding(
                "fail", "wrong-device", message, f"update {number}", summed, stored, "the push skipped the merge"
            )
    if len(calls) != expected.updater_calls:
        message = f"the updater ran {len(calls)} times for {expected.updater_calls} pushes of a key"
        return Finding("fail", "update-count", message, "the updater", str(len(calls)), str(expected.updater_calls))
    return None


def _evidence(scenario: StoreScenario, expected: StoreExpectations) -> Pass:
    """Count what was compared in a scenario that went as it should."""
    compared: Counter[str] = Counter(PULLED if each.changed else UNCHANGED for each in expected.readings.values())
    if any(each.key is not None for each in expected.readings.values()):
        compared.setdefault(PULLED, 0)
    if barriers := min(sum(isinstance(each, Barrier) for each in own) for own in scenario.ranks):
        compared[BARRIERS] = barriers if len(scenario.ranks) > 1 else 0
    if expected.updater_calls is not None:
        compared[UPDATER_CALLS] = expected.updater_calls
    if refusals := controlled_refusals(scenario):
        compared[REFUSALS] = refusals
    return Pass(dict(compared))


def judge(play: Play, history: History, offer: Capabilities) -> Finding | Pass:
    scenario = play.scenario
    assert isinstance(scenario, StoreScenario)
    expected = interpret(scenario, offer)
    sizes = world_sizes(offer.layout(play.devices, play.workers), play.workers)
    for index in range(max(map(len, scenario.ranks))):
        for rank, operations in enumerate(scenario.ranks):
            operation = operations[index] if index < len(operations) else None
            try:
                if isinstance(operation, Call) and operation.refused:
                    finding = must_be_refused(history, index, rank, operation.refused)
                else:
                    finding = (
                        _judge_read(history, expected, index, rank, sizes)
                        if (index, rank) in expected.readings
                        else None
                    )
            except CutShort:
                continue
            if finding:
                return finding
    finding = _judge_barriers(scenario, history)
    if not finding and expected.updater_calls is not None:
        finding = _judge_updater(scenario, history, expected)
    if not (finding or history.mishaps):
        for reading in expected.readings.values():
            require_power(reading.expected.value.radius, reading.expected.effect, reading.about)
    return finding or _evidence(scenario, expected)
