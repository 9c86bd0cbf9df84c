"""Judges a store scenario."""

import math
from collections import Counter
from itertools import compress
from typing import Any

import numpy as np

from kvproof.checks.controls import controlled_refusals
from kvproof.checks.evidence import BARRIERS, PULLED, REFUSALS, UNCHANGED, UPDATER_CALLS
from kvproof.checks.judges.compare import mismatch, read_pattern, require_power, world_sizes
from kvproof.checks.judges.observations import CutShort, evidence, must_be_refused
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.record import Series
from kvproof.model.scenario import Play
from kvproof.model.store_scenario import Barrier, Call, StoreScenario
from kvproof.oracle.store import Reading, StoreDue, interpret


def _series(history: History, due: StoreDue, wrong: Reading, element: int) -> Series | None:
    points: dict[int, tuple[float | None, float]] = {}
    for (operation, rank), reading in due.readings.items():
        seen = history.observations.get(Place(operation, 0, rank, "value"))
        if reading.about == wrong.about and seen is not None and min(seen.size, reading.due.value.mid.size) > element:
            value = float(seen.flat[element])
            if reading.round not in points or reading is wrong:
                finite = value if math.isfinite(value) else None
                points[reading.round] = finite, float(reading.due.value.mid.flat[element])
    if len(points) < 2:
        return None
    label = f"element {element} of {wrong.about}"
    return Series(label, list(points), [seen for seen, _ in points.values()], [due for _, due in points.values()])


def _with_absent_rows(seen: Any, rows: list[int], reading: Reading) -> Any:
    """Fill in rows that are left out and due to be zero. Return None if the rows differ in any other way."""
    assert reading.rows is not None
    present, due = np.isin(reading.rows, rows), reading.due.value.mid
    if list(compress(reading.rows, present)) != rows or due[~present].any() or seen.shape != due[present].shape:
        return None
    whole = np.zeros(due.shape, seen.dtype)
    whole[present] = seen
    return whole


def _judge_read(history: History, due: StoreDue, operation: int, rank: int, sizes: dict[str, int]) -> Finding | None:
    reading = due.readings[operation, rank]
    where = f"round {reading.round}, {reading.about}" if reading.round else reading.about
    seen = evidence(history, Place(operation, 0, rank, "value"))
    if reading.rows is not None and (rows := evidence(history, Place(operation, 0, rank, "rows"))) != reading.rows:
        seen = _with_absent_rows(seen, rows, reading)
        if seen is None:
            return Finding(
                "fail", "wrong-rows", f"{where} came back with other rows", where, str(rows), str(reading.rows)
            )
    wrong = mismatch(seen, reading.due.value)
    if wrong is None:
        return None
    if reading.key is None:
        cause, what = "buffer-changed", "was changed by the store"
    elif not np.isfinite(seen).all():
        cause, what = "non-finite", "is not finite"
    elif not reading.round:
        cause, what = "wrong-start", "is not the value that rank 0 initialised"
    elif reading.updated:
        cause, what = "wrong-update", "is not the updated value"
    else:
        cause, what = "wrong-sum", "is not the reduction of what was pushed"
    pattern = read_pattern(seen, reading.due, sizes, updated=reading.updated)
    series = _series(history, due, reading, wrong.element)
    return Finding("fail", cause, f"{where} {what}: {wrong.extent}", where, wrong.seen, wrong.due, pattern, series)


def _judge_barriers(scenario: StoreScenario, history: History) -> Finding | None:
    times = [
        [evidence(history, Place(index, 0, rank, "barrier")) for index, op in enumerate(ops) if isinstance(op, Barrier)]
        for rank, ops in enumerate(scenario.ranks)
    ]
    for number, barrier in enumerate(zip(*times, strict=False), 1):
        early = min(range(len(barrier)), key=lambda rank: barrier[rank][1])
        late = max(range(len(barrier)), key=lambda rank: barrier[rank][0])
        if barrier[early][1] < barrier[late][0]:
            message = f"rank {early} left barrier {number} before rank {late} had entered it"
            return Finding(
                "fail", "barrier-leaks", message, f"barrier {number}, rank {early}", "it went on", "it waits"
            )
    return None


def _judge_updater(scenario: StoreScenario, history: History, due: StoreDue) -> Finding | None:
    calls = evidence(history, Place(len(scenario.ranks[0]), 0, 0, "updates"))
    for number, (summed, stored) in enumerate(calls, 1):
        if summed != stored:
            message = f"call {number} of the updater had the sum on {summed} and the stored value on {stored}"
            return Finding(
                "fail", "wrong-device", message, f"update {number}", summed, stored, "the push skipped the merge"
            )
    if len(calls) != due.updater_calls:
        message = f"the updater ran {len(calls)} times for {due.updater_calls} pushes of a key"
        return Finding("fail", "update-count", message, "the updater", str(len(calls)), str(due.updater_calls))
    return None


def _evidence(scenario: StoreScenario, due: StoreDue) -> Pass:
    """Count what was compared in a scenario that went as it should."""
    compared: Counter[str] = Counter(PULLED if each.changed else UNCHANGED for each in due.readings.values())
    if any(each.key is not None for each in due.readings.values()):
        compared.setdefault(PULLED, 0)
    if barriers := min(sum(isinstance(each, Barrier) for each in own) for own in scenario.ranks):
        compared[BARRIERS] = barriers if len(scenario.ranks) > 1 else 0
    if due.updater_calls is not None:
        compared[UPDATER_CALLS] = due.updater_calls
    if refusals := controlled_refusals(scenario):
        compared[REFUSALS] = refusals
    return Pass(dict(compared))


def judge(play: Play, history: History, offer: Capabilities) -> Finding | Pass:
    scenario = play.scenario
    assert isinstance(scenario, StoreScenario)
    due = interpret(scenario, offer)
    sizes = world_sizes(*offer.layout(play.devices, play.workers), play.workers)
    for index in range(max(map(len, scenario.ranks))):
        for rank, operations in enumerate(scenario.ranks):
            operation = operations[index] if index < len(operations) else None
            try:
                if isinstance(operation, Call) and operation.refused:
                    finding = must_be_refused(history, index, rank, operation.refused)
                else:
                    finding = _judge_read(history, due, index, rank, sizes) if (index, rank) in due.readings else None
            except CutShort:
                continue
            if finding:
                return finding
    finding = _judge_barriers(scenario, history)
    if not finding and due.updater_calls is not None:
        finding = _judge_updater(scenario, history, due)
    if not (finding or history.mishaps):
        for reading in due.readings.values():
            require_power(reading.due.value.radius, reading.due.effect, reading.about)
    return finding or _evidence(scenario, due)
