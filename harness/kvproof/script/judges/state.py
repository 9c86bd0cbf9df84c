"""The state that training uses is the same on all ranks, and is what one device would have made of the global batch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from kvproof.model.passing import Pass
from kvproof.script.judges import replicas, summed_means
from kvproof.script.judges.comparison import Comparison, norm
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, some, unjudged
from kvproof.script.judges.state_history import Kept, all_kept, batch_sizes, distance, is_reordered, rounding, vector
from kvproof.script.trial import Trial

Severity = Literal["fail", "warn"]

_COPIES = ("weight", "shadow")
_REGISTERED = ("weight", "buffer")
_SPREADS = 8
_MISFIT = 0.02  # the share of a difference that a factor may leave unexplained
_DIVIDE = "the ranks' means are summed: divide by the world size after the all-reduce"
_REDUCE = "all-reduce the batch's statistics, or all-gather its rows, before they update it"


def _is_state(kept: Kept, trial: Trial, way: str = "") -> bool:
    """Say whether training uses a piece as state of the model, rather than as data or as a part of some samples."""
    piece, sizes = kept.first, [size for size in kept.first.shape if size > 1]
    if f"feeds{way}" not in kept.uses or "local" in kept.origins:
        return False
    if piece.kind in _COPIES:
        return True
    shared = "applied" in kept.uses or not sizes
    by_sample = len(piece.shape) > 1 and not shared and not batch_sizes(trial).isdisjoint(piece.shape[:2])
    replayed = len(kept.joined) > 1 and not any(step.substituted for step in trial.joined_replay.steps)
    if not kept.has_one_shape or (by_sample and (trial.mirrored or not replayed)):
        return False
    if piece.kind == "buffer":
        return True
    if kept.is_constant:
        is_statistic = "applied" in kept.uses and len(sizes) == 1 and "float" in piece.dtype
        return kept.steps[0] == 0 and (piece.kind == "attribute" or is_statistic)
    is_data = "input" in kept.uses and not (shared and ("pooled" in kept.origins or not kept.site))
    if (
        piece.kind == "variable" and "stored" in kept.origins
    ):  # a rollout's or a replay buffer's rows are only looked up
        is_data |= "multiplied" not in kept.uses or "pooled" not in kept.origins
    elif piece.kind == "variable" and not shared:
        is_data |= "pooled" not in kept.origins
    return (f"carried{way}" in kept.uses or kept.moves_on_rank_0_alone) and not is_data


def _is_held_whole(kept: Kept) -> bool:
    """Ranks that split a model each have their own offsets, copies of their own shards, and counts of their experts."""
    shapes = {each.shape == kept.first.shape for each in kept.joined.values()}
    return kept.first.kind not in _COPIES and not kept.is_constant and shapes == {True}


def _apart(kept: Kept) -> list[tuple[int, int, float]]:
    """List the steps at which some rank's value is not rank 0's, with that rank and the distance."""
    found = []
    for step in kept.steps:
        first, *others = (own[step] for own in kept.ranks)
        size, rank = max((distance(first.sketch, own.sketch), rank) for rank, own in enumerate(others, 1))
        if size > rounding(first):
            found.append((step, rank, size))
    reordered = all(is_reordered(kept.ranks[0][step], kept.ranks[rank][step]) for step, rank, _ in found)
    return [] if reordered and len(kept.first.shape) + len(found) > 2 and not kept.is_constant else found


def _finding(kept: Kept, step: int, verdict: Severity, cause: str, message: str, seen: str, pattern: str) -> Finding:
    due = "equal on all ranks" if cause == "stale-copy" else "what one device makes of all the ranks' samples"
    return Finding(verdict, cause, message, place(f"before step {step + 1}", kept.name, kept.site), seen, due, pattern)


def _between_ranks(kept: Kept, apart: list[tuple[int, int, float]], trial: Trial) -> Finding | None:
    (step, rank, size), piece = apart[0], kept.first
    seen = f"rank {rank} is {size:.2g} (relative) from rank 0, and up to {max(each[2] for each in apart):.2g}"
    trains, stale = _is_state(kept, trial, "-unreduced"), len({own.sketch for own in kept.ranks[rank].values()}) == 1
    if piece.kind in _COPIES and not ("pooled" in kept.origins and not stale) and "local" not in kept.origins:
        site = kept.uses_by_rank[rank].get("computed-with")
        if not (trains or (site is not None and apart[-1][0] == kept.steps[-1])):
            return None
        message = f"the ranks {'train against' if trains else 'evaluate'} different copies of the weights"
        pattern = "make the copy after the model is wrapped or broadcast, and update it on every rank"
        fades = step == 0 and not (trains or stale)  # every rank moves its own towards the same weights
        found = _finding(kept, step, "warn" if fades else "fail", "stale-copy", message, seen, pattern)
        return found if kept.site else replace(found, where=place(found.where, site or ""))
    if not trains:
        return None
    if kept.is_constant:
        message = "the ranks train with different values of a constant"
        pattern = "compute it from all the data or from one seed, or broadcast it from rank 0"
        return _finding(kept, step, "warn", "local-state", message, seen, pattern)
    # Ranks may keep banks of their own samples on purpose, or bring their statistics together now and then.
    is_bank = piece.kind == "variable" and "applied" not in kept.uses and sum(size > 1 for size in piece.shape) > 1
    meets_again = len(apart) < sum(each >= step for each in kept.steps) and bool(
        {"reduced", "broadcast"} & kept.origins
    )
    message = "each rank trains with state of its own"
    verdict: Severity = "warn" if is_bank or meets_again else "fail"
    return _finding(kept, step, verdict, "local-state", message, seen, "update it on every rank" if stale else _REDUCE)


class _Replayed:
    """Compares rank 0's state with the joined replay's."""

    def __init__(self, trial: Trial, count: int) -> None:
        self._trial = trial
        self.found_a_factor = False  # it explains why what is made from that piece differs too
        steps = [] if trial.mirrored else [Comparison(trial, index, before_clip=False) for index in range(count)]
        # With other micro-batches than the ranks have, state that each of them updates moves at another pace.
        self._alike = {each.index: each for each in steps if each.joined and each.joined.micro == each.ranks[0].micro}
        own = trial.baseline.steps[:1] if trial.together else []
        self._splits_its_batch = bool(own) and own[0].samples == sum(each.samples for each in trial.at(0))

    def _moves(self, kept: Kept) -> list[tuple[int, int]]:
        return [pair for pair in kept.moves if pair[0] in self._alike and all(step in kept.joined for step in pair)]

    def exact_moves(self, kept: Kept) -> list[tuple[int, int]]:
        """Return the moves that the replay made from the ranks' own samples and activations."""
        steps = self._alike
        exact = {at for at, each in steps.items() if each.joined_is_faithful and not each.joined_has_stand_ins}
        return [pair for pair in self._moves(kept) if pair[0] in exact]

    def differs(self, kept: Kept, before: int, step: int) -> bool:
        own, due = kept.ranks[0][step], kept.joined[step]
        if distance(own.sketch, due.sketch) <= rounding(own) or is_reordered(own, due):
            return False
        if own.shape != kept.ranks[0][before].shape or not math.isfinite(distance(own.sketch, due.sketch)):
            return True
        perturbed = kept.perturbed.get(step, due)
        spread = norm(vector(perturbed) - vector(due)) if perturbed.shape == due.shape else 0.0
        share = 0.25 if self._alike[before].precision.endswith("16") else 0.01  # rounding may tip an argmin
        move = norm(vector(own) - vector(kept.ranks[0][before]))
        return norm(vector(own) - vector(due)) > _SPREADS * spread + share * move

    def factor(self, kept: Kept) -> float | None:
        """Return N or 1/N, if each move is a decay of the old value plus so many times one device's addition."""
        moves = [pair for pair in self._moves(kept) if len({len(kept.ranks[0][step].sketch) for step in pair}) == 1]
        if not moves or not all(self.differs(kept, *pair) for pair in moves[:3]):
            return None
        for chosen in (moves, moves[:1]):
            old, new, old_due, due = (
                np.concatenate([vector(run[pair[end]]) for pair in chosen])
                for run in (kept.ranks[0], kept.joined)
                for end in (0, 1)
            )
            added = np.abs(new - old)
            if len(new) < 3 or not np.isfinite([old, new, old_due, due]).all() or np.ptp(added) < 1e-3 * added.max():
                continue  # a counter may add a batch size that the script fixes
            for factor in (self._trial.devices, 1 / self._trial.devices):
                for start in (old, old_due):  # whether or not the replay was handed the ranks' state
                    rest, base = new - factor * due, old - factor * start
                    decay = float(np.clip(rest @ base / (base @ base), 0, 1)) if base.any() else 0.0
                    if norm(rest - decay * base) < _MISFIT * norm(new - due - decay * (old - start)):
                        return factor
        return None

    def judge(self, kept: Kept) -> Finding | None:
        """For a piece on which the ranks agree as each step begins."""
        exact = self.exact_moves(kept)
        wrong = [step for before, step in exact if self.differs(kept, before, step)]
        usual = len(wrong) > max(1, len(exact) / 2)
        sizes = [distance(kept.ranks[0][step].sketch, kept.joined[step].sketch) for step in wrong]
        seen = f"{sizes[0]:.2g} (relative) from one device's, and up to {max(sizes):.2g}" if wrong else ""
        restarts = {"reduced", "picked"} <= kept.origins  # as when unused codes are drawn anew from rank 0's batch
        lost = _lost_updates(kept)
        if not restarts and (usual and any(kept.overwritten) if len(exact) > 1 else lost):
            message = "each rank updates state from its own samples, and DDP overwrites that with rank 0's"
            step = wrong[0] if wrong else lost[0][0]
            seen = seen or f"before the broadcast, a rank is {lost[0][1]:.2g} (relative) from rank 0"
            return _finding(kept, step, "fail", "local-state", message, seen, _REDUCE)
        if factor := self.factor(kept):
            self.found_a_factor = True
            return self._scaled(kept, factor)
        if (usual or len(exact) < 2) and (site := summed_means.site_of(kept, self._trial)):
            devices = self._trial.devices
            message = f"a moving average takes in the sum of the ranks' means, which is {devices} x their mean"
            seen = f"{devices} x the mean at each update, from the all-reduce at {site}"
            return _finding(kept, kept.moves[0][1], "fail", "state-factor", message, seen, _DIVIDE)
        if not usual or "picked" in kept.origins:
            return None
        if "reduced" in kept.origins:
            message = "the ranks agree on state that one device does not get from their samples"
            pattern = "reduce sums and counts, and derive the rest: a mean of variances or of ratios is not the batch's"
            return _finding(kept, wrong[0], "warn", "state-differs", message, seen, pattern)
        if {"broadcast", "pooled"} <= kept.origins:
            message = "all ranks are sent state that follows the samples of one"
            return _finding(kept, wrong[0], "fail", "local-state", message, seen, _REDUCE)
        return None

    def _scaled(self, kept: Kept, factor: float) -> Finding | None:
        step, devices = self._moves(kept)[0][1], self._trial.devices
        size = distance(kept.ranks[0][step].sketch, kept.joined[step].sketch)
        seen = f"{size:.2g} (relative) from one device's after one update"
        if factor > 1:
            message = f"what goes into the state is {devices} x what it is on one device, the device count"
            return _finding(kept, step, "fail", "state-factor", message, seen, _DIVIDE)
        if not self._splits_its_batch:  # the replay may divide its larger batch by a size that the script fixes
            return None
        message = f"what goes into the state is 1/{devices} of what it is on one device"
        pattern = "counts are averaged where they should be summed, or a mean is divided by the world size twice"
        return _finding(kept, step, "warn", "state-factor", message, seen, pattern)


def _lost_updates(kept: Kept) -> list[tuple[int, float]]:
    """List the steps at which DDP threw away another rank's own update, if it does so as a rule."""
    lost = {
        step: size
        for before, step in kept.moves
        for own, overwritten in zip(kept.ranks, kept.overwritten, strict=True)
        if (sketch := overwritten.get(step) or overwritten.get(before)) and sketch != own[before].sketch
        if (size := distance(sketch, own[step].sketch)) > rounding(kept.first)
    }
    return list(lost.items()) if len(lost) > max(1, len(kept.moves) / 2) else []


def _is_reported_at_start(kept: Kept, trial: Trial) -> bool:
    """Say whether `replicas.start` has warned of a piece that starts apart."""
    if kept.first.kind == "buffer":
        return kept.is_constant and bool(replicas.first_split(trial, "buffers"))
    return kept.first.kind == "weight" and "feeds" not in kept.uses and bool(replicas.unused_still_apart(trial))


def _merged(findings: list[tuple[Kept, Finding]]) -> Iterator[Finding]:
    """State that is wrong makes other state wrong, so the worst and earliest is named, and the rest listed with it."""
    if findings:
        kinds = ["weight", "buffer", "shadow", "attribute", "variable"]
        findings.sort(key=lambda each: (each[1].verdict != "fail", kinds.index(each[0].first.kind)))
        worst, others = findings[0][1], [kept.name for kept, _ in findings[1:]]
        yield replace(worst, seen=f"{worst.seen}; also in {some(others, 3)}") if others else worst


def _lost_writes(trial: Trial) -> Finding | None:
    """One device updates a sharded model that no optimizer trains at every step, and some rank never does."""
    moved, still = (trial.joined_replay.happened(what) for what in ("shards-moved", "shards-still"))
    idle = (
        at for at, rank in enumerate(trial.ranks) if rank.happened("shards-still") and not rank.happened("shards-moved")
    )
    if still or len(moved) < 2 or (rank := next(idle, None)) is None:
        return None
    # Small weights may stay gathered, and then the script can keep them up to date with no shard.
    if all(Comparison(trial, index, before_clip=False).agrees for index in range(trial.in_step)):
        return None
    message = f"one device updates a copy of the weights at each step, and rank {rank}'s shards of it never change"
    pattern = "what is written to gathered weights is lost as they are sharded again: pass modifier_rank"
    where = place(f"before step {moved[0].step + 1}", moved[0].detail)
    return Finding("fail", "stale-copy", message, where, pattern=pattern)


def judge(trial: Trial) -> Iterator[Outcome]:
    if unseen := [event for rank in trial.ranks for event in rank.happened("state-unseen")]:
        yield unjudged("state", f"the script's state could not be read ({place(unseen[0].detail, unseen[0].site)})")
        return
    if lost := _lost_writes(trial):
        yield lost
        return
    if trial.split.computes_apart and (trial.mirrored or trial.split.layout.replicas == 1):
        yield skipped("state besides the trained weights is not compared between the parts of a split model")
        return
    trial = trial.readers()
    parted = replicas.first_split(trial, "weights")
    # Once the weights have parted, so does all that is computed with them.
    count = min(parted.index if parted else trial.together + 1, trial.first_uneven_step or trial.together + 1)
    pieces = all_kept(trial, count) if trial.devices > 1 else []
    if trial.split.computes_apart:
        pieces = list(filter(_is_held_whole, pieces))
    if count < 2 and parted:
        yield skipped("the ranks' weights differ within the first step")
        return
    replayed = _Replayed(trial, min(count, trial.in_step)) if pieces else None
    findings: list[tuple[Kept, Finding]] = []
    names: dict[str, list[str]] = defaultdict(list)
    counts = {"values against the other ranks": 0, "updates against one device": 0}
    for kept in pieces:
        apart, is_state, found = _apart(kept), _is_state(kept, trial), None
        if apart and not (apart[0][0] == 0 and _is_reported_at_start(kept, trial)):
            found = _between_ranks(kept, apart, trial)
        elif not apart and is_state and replayed:
            found = replayed.judge(kept)
            exact = replayed.exact_moves(kept)
            matched = sum(not replayed.differs(kept, *pair) for pair in exact)
            counts["updates against one device"] += matched
            names["unreplayed"] += [kept.name] * (bool(kept.moves) and not found and 2 * matched <= len(exact))
        findings += [(kept, found)] if found else []
        if is_state or kept.first.kind in (*_REGISTERED, "shadow"):
            agreed = [step for step in kept.steps if not apart or (kept.first.kind in _COPIES and step > apart[-1][0])]
            counts["values against the other ranks"] += len(agreed)
            ends_apart = bool(apart) and (apart[-1][0] == kept.steps[-1] or kept.first.kind not in _COPIES)
            is_local = (ends_apart or any(kept.overwritten)) and not found and "local" not in kept.origins
            names["local"] += [kept.name] * is_local
            names["agreed"] += [kept.name] * bool(agreed)
    if replayed and replayed.found_a_factor:
        findings = [(kept, found) for kept, found in findings if found.cause != "state-differs"]
    yield from _merged(findings)
    if names["local"] and not findings:
        yield Note(f"The ranks differ in state that they were not seen to train with as it is: {some(names['local'])}.")
    if names["unreplayed"] and not findings:
        listed = some(names["unreplayed"])
        yield Note(f"The ranks agree on {listed}, but no replay could show that one device gets the same.")
    if any(counts.values()):
        summary = f"the ranks agree on {len(names['agreed'])} pieces of state"
        yield Pass({kind: number for kind, number in counts.items() if number}, summary=summary)
    elif names["local"] and not findings:
        yield skipped(
            f"the ranks differ in all their state, and were not seen to train with it: {some(names['local'])}"
        )
    elif not findings:
        yield skipped("the script was not seen to keep state that the ranks should agree on, besides what it trains")


def is_at_fault(trial: Trial) -> bool:
    return any(isinstance(each, Finding) and each.verdict in ("fail", "warn") for each in judge(trial))
