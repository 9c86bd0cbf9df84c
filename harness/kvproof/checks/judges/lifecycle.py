"""Judges lifecycle scenarios: the job is usable after every call, and is built only once."""

from collections.abc import Mapping, Sequence

from kvproof.checks.evidence import RESOURCES, SUMS, combined
from kvproof.checks.judges.observations import evidence
from kvproof.guest.protocol import observations
from kvproof.guest.protocol.scenarios import LifecycleScenario
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities
from kvproof.model.passing import Pass
from kvproof.model.scenario import Play


def _built_again(held: Mapping[str, int], limit: Mapping[str, int], where: str, why: str) -> Finding | None:
    for name, count in held.items():
        if count > limit[name]:
            message = f"{where} holds {count} {name}, and {limit[name]} {why}"
            pattern = "the communication layer was built again"
            return Finding(
                "fail", "initialised-twice", message, where, f"{count} {name}", f"at most {limit[name]}", pattern
            )
    return None


def _judge_rank(
    calls: Sequence[str],
    history: History,
    rank: int,
    ranks: int,
    offer: Capabilities,
    alone: Mapping[str, Mapping[str, int]],
) -> Finding | Pass:
    compared = {SUMS: 0, RESOURCES: 0}
    unbuilt = {"communicators": history.get(Place(-1, 0, rank, observations.COMMUNICATORS_BEFORE)) or 0}
    called: list[str] = []
    held: dict[str, int] = {}
    for index, name in enumerate(calls):
        if name == "leave":
            called = []
            continue
        where = f"rank {rank} after {', '.join(calls[: index + 1])}"
        error = evidence(history, Place(index, 0, rank, observations.REFUSAL))
        if error is not None and not (called and "strict_entry" in offer.features):
            return Finding("fail", "raised", f"{where} raised {error}", where)
        probe, expected = evidence(history, Place(index, 0, rank, observations.PROBE)), ranks * (ranks + 1) // 2
        if probe != expected:
            return Finding(
                "fail", "wrong-sum", f"{where}: a sum over the ranks is wrong", where, f"{probe:g}", str(expected)
            )
        before, held = held, evidence(history, Place(index, 0, rank, observations.RESOURCES))
        finding = _built_again(held, before, where, "before this repeated call") if name in called else None
        if ranks > 1:  # a lone rank's own number comes back from a job that does not exist, too
            compared[SUMS] += 1
        if index:  # the first call only sets the measure
            compared[RESOURCES] += sum(count > unbuilt.get(resource, 0) for resource, count in held.items())
        called.append(name)
        if not finding and len(set(called)) > 1 and set(called) <= set(alone):
            most = {resource: max(alone[each][resource] for each in called) for resource in held}
            finding = _built_again(held, most, where, "are the most that one of these calls needs alone")
        if finding:
            return finding
    return Pass(compared)


def judge(plays: Sequence[Play], histories: Sequence[History], offer: Capabilities) -> Finding | Pass:
    played = [
        (play.scenario.calls, history)
        for play, history in zip(plays, histories, strict=False)
        if isinstance(play.scenario, LifecycleScenario)
    ]
    ranks, _ = offer.processes(plays[0].devices, plays[0].workers)
    # A first call that raised on some rank has built only a part, which is no measure for the other orders.
    refusals = [Place(0, 0, rank, observations.REFUSAL) for rank in range(ranks)]
    whole = [(calls, history) for calls, history in played if not any(map(history.get, refusals))]
    passes = []
    for rank in range(ranks):
        first = Place(0, 0, rank, observations.RESOURCES)
        alone = {calls[0]: held for calls, history in whole if (held := history.get(first)) is not None}
        for calls, history in played:
            if isinstance(found := _judge_rank(calls, history, rank, ranks, offer, alone), Finding):
                return found
            passes.append(found)
    return combined(passes)
