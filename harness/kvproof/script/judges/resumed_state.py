"""Compares what a restart holds, as it begins its first steps, with what the interrupted run held at the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvproof.guest.protocol.events import Sketches
from kvproof.guest.protocol.life import Held
from kvproof.model.passing import Pass
from kvproof.script.judges import replicas
from kvproof.script.judges.finding import Finding, Outcome, skipped, some
from kvproof.script.judges.restarts import held
from kvproof.script.recording import Trace


@dataclass(frozen=True)
class _Loss:
    names: list[str]
    seen: str


def _differing(due: Sketches, actual: Sketches) -> list[str]:
    found = replicas.split(0, [due, actual])
    return found.names if found else []


def _lost(due: Sketches, actual: Sketches, *, required: bool = True) -> _Loss | None:
    """A tensor that is missing counts only if it is `required`, and was not all zeros."""
    absent = [name for name in due if required and name not in actual and np.frombuffer(due[name]).any()]
    if not (names := _differing(due, actual)):
        return _Loss(absent, f"{len(absent)} of {len(due)} tensors are missing: {some(absent, 2)}") if absent else None
    pairs = [(np.frombuffer(due[name]), np.frombuffer(actual[name])) for name in names]
    apart = sum(
        np.square(one - other).sum() if one.shape == other.shape else np.square(one).sum() for one, other in pairs
    )
    size = np.sqrt(
        apart / max(1e-300, *(sum(np.square(each).sum() for each in side) for side in zip(*pairs, strict=True)))
    )
    return _Loss(names, f"{len(names)} of {len(due)} tensors differ, by {size:.2g} (relative): {some(names, 2)}")


def _finding(cause: str, message: str, rank: int, lost: _Loss, remedy: str) -> Finding:
    return Finding("fail", cause, message, f"rank {rank}", lost.seen, "as in the run that went on", remedy)


def _weights(rank: int, start: Held | None, due: Held, actual: Held) -> Iterator[Finding]:
    if lost := _lost(due.weights, actual.weights, required=False):
        is_fresh = start and not set(lost.names) & set(_differing(start.weights, actual.weights))
        what = "are as they were before the first step" if is_fresh else "are not those that the run had at its save"
        remedy = "save all the weights in full precision, and load them on every rank with strict=True"
        yield _finding("weights-lost", f"after the load, weights {what}", rank, lost, remedy)


def _optimizer(rank: int, due: Held, actual: Held) -> Iterator[Finding]:
    if lost := _lost(due.optimizer, actual.optimizer):
        if set(lost.names) & actual.optimizer.keys():
            message = "the optimizer's state after the load is not what it was"
            remedy = "where ranks hold different parts of it, gather them or save each rank's"
        else:
            message = f"the optimizer starts anew{f' on rank {rank}' * bool(rank)}: its state is empty after the load"
            remedy = "save optimizer.state_dict(), and load it on every rank into the optimizer that is stepped"
        yield _finding("optimizer-state-lost", message, rank, lost, remedy)


def _scaler(rank: int, due: Held, actual: Held) -> Iterator[Finding]:
    for name, value in due.scalers.items():
        if actual.scalers.get(name, value) != value:
            seen, remedy = f"{name} is {actual.scalers[name]:g}", "save scaler.state_dict(), and load it on every rank"
            message = "the loss scaler does not go on from where it was"
            yield Finding("fail", "scaler-lost", message, f"rank {rank}", seen, f"{value:g}", remedy)


def _moving(states: dict[int, Held], since: int) -> set[str]:
    later = [state.copies for steps, state in states.items() if steps >= since]
    return set(_differing(later[0], later[-1])) | (later[-1].keys() - later[0].keys())


def _others(rank: int, runs: Sequence[dict[int, Held]], restart: dict[int, Held], anchor: int) -> Iterator[Finding]:
    """A rank may get rank 0's buffers or copies for its own, as with BatchNorm's statistics."""
    onward, first = runs[rank], restart[0]
    due = onward[anchor]
    has = first.used | first.copies  # the restart has yet to call its other models
    on_rank_0 = runs[0][anchor].used | runs[0][anchor].copies
    fine = (on_rank_0.keys() & has.keys()) - set(_differing(on_rank_0, has))
    if 1 in restart and anchor + 1 in onward:  # a cache is filled again by the first step
        fine |= onward[anchor + 1].used.keys() - _differing(onward[anchor + 1].used, restart[1].used)
    used = {name: each for name, each in due.used.items() if name not in fine}
    # The script may keep a loaded checkpoint around, or a copy that it no longer needs. State is what goes on changing.
    swapped = fine.intersection(_differing(due.copies, has))
    live = (_moving(onward, anchor) & _moving(restart, 0)) - swapped
    changed = set(_differing(onward[0].copies, due.copies)) - swapped if 0 in onward else set()
    remedy = "save it too, and load it after anything that copies the weights into it"
    if lost := _lost(used, has, required=False):
        yield _finding("state-lost", "buffers, frozen weights or a teacher are not what they were", rank, lost, remedy)
    elif lost := _lost({name: each for name, each in due.copies.items() if name in live}, first.copies):
        yield _finding("state-lost", "a copy of the weights, such as an EMA, is not what it was", rank, lost, remedy)
    elif lost := _later(onward, restart, anchor, live):
        message = "a copy of the weights, such as an EMA, is loaded and then updated in another way"
        yield _finding("state-lost", message, rank, lost, "save the count of its updates too")
    elif lost := _lost({name: due.copies[name] for name in changed if ":" in name}, first.copies, required=False):
        found = _finding("state-lost", "a model that training does not call is not what it was", rank, lost, remedy)
        yield replace(found, verdict="warn")


def _later(onward: dict[int, Held], restart: dict[int, Held], anchor: int, live: set[str]) -> _Loss | None:
    for steps, actual in restart.items():
        due = onward.get(anchor + steps)
        if due is None or due.weights != actual.weights:
            return None
        if lost := _lost({name: each for name, each in due.copies.items() if name in live}, actual.copies):
            return lost
    return None


def compare(ranks: Sequence[Trace], restart: Sequence[Trace], anchor: int) -> Iterator[Outcome]:
    runs = list(map(held, ranks))
    for rank, (onward, own) in enumerate(zip(runs, map(held, restart), strict=True)):
        if 0 not in own:
            continue
        due, actual = onward[anchor], own[0]
        yield from _weights(rank, onward.get(0), due, actual)
        yield from _optimizer(rank, due, actual)
        yield from _scaler(rank, due, actual)
        yield from _others(rank, runs, own, anchor)
        compared = {
            "weights": len(due.weights.keys() & actual.weights.keys()),
            "optimizer states": len(due.optimizer),
            "other tensors": len((due.used | due.copies).keys() & (actual.used | actual.copies).keys()),
        }
        summary = "a restart has the state of the run that went on"
        yield Pass(
            {kind: count for kind, count in compared.items() if count or kind == "weights"}, ("weights",), summary
        )


def compare_resized(ranks: Sequence[Trace], same: Sequence[Trace], alone: Trace, anchor: int, where: str) -> Outcome:
    """Only what a restart on the ranks does get back is asked of one device."""
    actual, count = held(alone)[0], 0
    for rank, restarted in zip(ranks, same, strict=True):
        due, got = held(rank)[anchor], held(restarted).get(0, Held())
        for what, part in (("weights", "weights"), ("optimizer's state", "optimizer")):
            wanted = {name: each for name, each in getattr(due, part).items() if getattr(got, part).get(name) == each}
            count += len(wanted)
            if lost := _lost(wanted, getattr(actual, part), required=part == "optimizer"):
                message = f"one device takes the ranks' checkpoint without a word, and does not get their {what}"
                remedy = "save whole tensors, or refuse a checkpoint from another device count"
                return Finding("warn", "lost-on-resize", message, where, lost.seen, "as the ranks had it", remedy)
    if not count:
        return skipped("a restart on the ranks does not get their state back either")
    return Pass({"tensors": count}, summary="one device gets the ranks' weights and optimizer state from their files")
