"""Compares the steps that a restart takes with those of the run that went on: rates, samples, draws and losses."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.guest.protocol.life import Chance, EvaluationBegins
from kvproof.guest.protocol.schedules import Schedule
from kvproof.model.passing import Pass
from kvproof.script.judges import draws, held_out, lives, restarts, short_runs
from kvproof.script.judges.finding import Finding, Note, Outcome, place, some
from kvproof.script.judges.metrics import relative_gap
from kvproof.script.judges.restarts import Interruption
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

_ROUNDING = 1e-6
_JUMP, _NARROW_JUMP = 1e-4, 2e-2  # of a loss in one step: rounding builds up more slowly
_FEWEST_TELLING = 4  # samples, for two batches to be equal by more than chance
_SAVE_GENERATORS = "save each rank's random state, or seed each epoch or step by its number and the rank"
_SAVE_POSITION = "save the epoch and the place in it, pass the epoch to the sampler, and skip the batches that are done"
_SAVE_SCHEDULE = "save scheduler.state_dict() or the step count, after the scheduler's step, and load it on every rank"


def _keys(step: Step) -> list[int]:
    return next((batch.keys for batch in reversed(step.of(LoaderBatch)) if batch.keys), [])


def _generators(step: Step) -> list[int]:
    return next((chance.states for chance in step.of(Chance)), [])


def _rates(step: Step) -> list[float]:
    return [rate or 0.0 for rate in step.rates]


def _gap(one: Sequence[float], other: Sequence[float]) -> float:
    return max((relative_gap(*pair) for pair in zip(one, other, strict=False)), default=0.0)


def _other_rates(one: Step, other: Step) -> bool:
    return _gap(_rates(one), _rates(other)) > _ROUNDING


def _other_samples(one: Step, other: Step) -> bool:
    """The same samples make other rows if they are augmented in another way."""
    return _apart(one, other) and one.rows != other.rows and (not _keys(one) or _keys(one) != _keys(other))


def _apart(one: Step, other: Step) -> bool:
    """The rows may be those of an evaluation that leaves its model in training mode, so the loss comes first."""
    losses = lives.losses(one), lives.losses(other)
    return _gap(*losses) > _ROUNDING if all(losses) else one.rows != other.rows


def _shown(values: Sequence[float]) -> str:
    return some((f"{value:.6g}" for value in values), 3)


def _where(index: int, rank: int) -> str:
    return place(f"update {index + 1} after the load", f"rank {rank}")


class Course:
    def __init__(self, trial: Trial, cut: Interruption, restart: Sequence[Trace], anchor: int) -> None:
        self._trial, self._cut, self._restart, self._anchor = trial, cut, restart, anchor
        self._jump = _NARROW_JUMP if any("16" in kind for kind in trial.ranks[0].steps[0].precision) else _JUMP
        twice = zip(cut.whole, cut.ranks, strict=True)
        # Where the script does not repeat itself, only the interrupted run knows what should have come.
        self._repeats = not any(any(map(_apart, one.steps, other.steps)) for one, other in twice)
        self._onward = cut.whole if self._repeats and not cut.run.epoch_batches else cut.ranks
        self._count = min(*(len(rank.steps) for rank in restart), *(len(rank.steps) - anchor for rank in self._onward))

    def _pair(self, index: int, rank: int) -> tuple[Step, Step]:
        """Return the step that was due, and the restart's."""
        return self._onward[rank].steps[self._anchor + index], self._restart[rank].steps[index]

    def _first(self, differ: Callable[[Step, Step], bool]) -> tuple[int, int] | None:
        """Return the first step of the restart, and the rank, for which this holds."""
        places = ((index, rank) for index in range(self._count) for rank in range(len(self._restart)))
        return next((found for found in places if differ(*self._pair(*found))), None)

    @property
    def _both_finished(self) -> bool:
        return short_runs.finished(self._onward) and short_runs.finished(self._restart)

    def _unless_shortened(self, found: Finding) -> Finding:
        """A script may count its steps by the dataset's length, which short epochs do not change."""
        if not self._cut.run.epoch_batches:
            return found
        message = f"{found.message}. Short epochs may be the cause: raise --reach, or check with less data, to be sure"
        return replace(found, verdict="warn", message=message)

    def compare(self, *, has_its_state: bool) -> Iterator[Outcome]:
        apart = self._first(_apart)
        found = [*self._schedule(apart[0] if apart else math.inf), *self._samples(), *self._length(alike=not apart)]
        if leaked := held_out.leaked_by_restart(self._cut.ranks, self._restart):
            message = "the restart splits the data anew, and evaluates on samples that the run has trained on"
            remedy = "split the data with a fixed seed, or save the split"
            found.insert(0, Finding("fail", "random-state-lost", message, "", f"{leaked} such samples", "none", remedy))
        if has_its_state and not any(each.verdict == "fail" for each in found):
            found += self._draws_or_unknown(*apart) if apart else self._saves()
        yield from found
        yield Pass({"restarts": 1, "steps": self._count}, ("steps",), "it goes on with the same rates and samples")
        if not self._repeats:
            yield Note("Two runs of the script differ from each other, so a restart's losses were not compared.")

    def _schedule(self, alike_until: float) -> Iterator[Finding]:
        due, actual = restarts.held(self._cut.ranks[0])[self._anchor], restarts.held(self._restart[0]).get(0)
        counts = due.schedulers | (actual.schedulers if actual else {})
        reset = [name for name, value in due.schedulers.items() if relative_gap(counts[name], value) > _ROUNDING]
        if found := self._first(_other_rates):
            index, rank = found
            expected, step = self._pair(index, rank)
            # Once the losses differ, so may a metric that the rates follow.
            evaluated = any(0 < at <= index for at, _ in lives.moments(self._restart[rank], EvaluationBegins))
            if not reset and index > alike_until and (evaluated or any(s.follows_metric for s in step.of(Schedule))):
                return
            rate = f"the rate of update {index + 1} after the load is"
            message = f"{rate} not that of update {self._anchor + index + 1}"
            if restarted := not _other_rates(self._onward[rank].steps[index], step):
                message = f"the schedule restarts: {rate} that of update {index + 1} of a new run"
            where = place(f"rank {rank}", next((each.site for each in step.of(Schedule)), ""))
            rates = _shown(_rates(step)), _shown(_rates(expected))
            lost = Finding("fail", "schedule-lost", message, where, *rates, _SAVE_SCHEDULE)
            yield lost if restarted else self._unless_shortened(lost)
        elif reset and (not self._both_finished or any(each.follows_metric for each in self._onward[0].of(Schedule))):
            message = f"the scheduler does not go on from where it was, though no rate differs in {self._count} steps"
            values = f"{reset[0]} is {counts[reset[0]]:g}", f"{due.schedulers[reset[0]]:g}"
            yield Finding("warn", "schedule-lost", message, "", *values, _SAVE_SCHEDULE)

    def _served_at(self, index: int, rank: int, holder: int) -> int | None:
        """Return the step at which the uninterrupted run's `holder` had the samples that a restarted rank has now."""
        own, steps = self._restart[rank].steps[index : index + _FEWEST_TELLING], self._onward[holder].steps
        for identity in (lambda step: step.rows, _keys):
            wanted = [identity(step) for step in (own[:1] if len(identity(own[0])) >= _FEWEST_TELLING else own)]
            for start in range(len(steps)) if sum(map(len, wanted)) >= _FEWEST_TELLING else ():
                if list(map(identity, steps[start : start + len(wanted)])) == wanted:
                    return start
        return None

    def _samples(self) -> Iterator[Finding]:
        """A new order for a new epoch is only another random draw."""
        if not (found := self._first(_other_samples)):
            return
        index, rank = found
        due_at, due = self._anchor + index, self._pair(index, rank)[0]
        start = max((at for at in range(due_at + 1) if restarts.starts_an_epoch(self._onward[0], at)), default=due_at)
        had = {key for each in self._onward for step in each.steps[start : self._anchor] for key in _keys(step)}
        coming = [key for step in self._restart[rank].steps[index : index + 2] for key in _keys(step)]
        served_at = self._served_at(index, rank, rank)
        if served_at is not None and served_at != due_at:
            what = "repeats" if served_at < due_at else "skips to"
            message, seen = f"the restart {what} the samples of update {served_at + 1}", f"update {served_at + 1}'s"
        elif others := [n for n in range(len(self._onward)) if n != rank and self._served_at(index, rank, n) == due_at]:
            message, seen = f"rank {rank} restarts with the samples of rank {others[0]}", f"rank {others[0]}'s"
        elif had.isdisjoint(_keys(due)) and (again := len(had.intersection(coming))):
            message = "the restart is served samples that the interrupted epoch had trained on"
            seen = f"{again} of its next {len(coming)}"
        else:
            return
        remedy = _SAVE_POSITION if _keys(due) else _SAVE_GENERATORS
        lost = Finding("fail", "position-lost", message, _where(index, rank), seen, f"update {due_at + 1}'s", remedy)
        yield lost if served_at == 0 else self._unless_shortened(lost)

    def _length(self, *, alike: bool) -> Iterator[Finding]:
        """A run whose losses differ may rightly stop early at another step."""
        left, taken = len(self._onward[0].steps) - self._anchor, len(self._restart[0].steps)
        longer = short_runs.finished(self._onward) and taken > left
        shorter = short_runs.finished(self._restart) and taken < left
        if (longer or shorter) and (alike or not self._restart[0].of(EvaluationBegins)):
            message = f"the restart trains for {'more' if longer else 'fewer'} steps than the run had left"
            seen = f"{taken} steps" + " or more" * (not short_runs.finished(self._restart))
            due = f"{left}" + " or more" * (not short_runs.finished(self._onward))
            remedy = "save every counter that ends the run, such as the epoch, the step and early stopping's patience"
            yield self._unless_shortened(Finding("fail", "position-lost", message, "", seen, due, remedy))

    def _drawn_from(self, rank: int) -> list[int]:
        """List the generators from which most steps draw."""
        states = list(map(_generators, self._onward[rank].steps[:20]))
        return [at for at, own in enumerate(zip(*states, strict=False)) if 2 * len(set(own)) > len(own) + 1]

    def _share_draws(self, index: int) -> bool:
        due, actual = zip(*(self._pair(index, rank) for rank in range(len(self._restart))), strict=True)
        return any(
            len({_generators(step)[at] for step in actual}) == 1 < len({_generators(step)[at] for step in due})
            for at in self._drawn_from(0)
        )

    def _draws_or_unknown(self, index: int, rank: int) -> Iterator[Finding]:
        due, actual = self._pair(index, rank)
        gap, where = _gap(lives.losses(due), lives.losses(actual)), _where(index, rank)
        losses = f"loss {_shown(lives.losses(actual))}", f"loss {_shown(lives.losses(due))}"
        if not self._repeats or (due.rows == actual.rows and index and gap < self._jump):
            return
        drawn = self._drawn_from(rank)
        if self._share_draws(index):
            message = "after the load all ranks make the same random draws, which they did not before"
            yield Finding("fail", "random-state-lost", message, where, *losses, "give each rank its own state back")
        elif due.rows != actual.rows or any(_generators(due)[at] != _generators(actual)[at] for at in drawn):
            at_first = _generators(self._onward[rank].steps[index])
            replays = any(_generators(actual)[at] == at_first[at] for at in drawn)
            what = f"those of update {index + 1} again" if replays else "not those that were due"
            message = f"the restart's random draws are {what}"
            found = Finding("warn", "random-state-lost", message, where, *losses, _SAVE_GENERATORS)
            yield replace(found, verdict="fail") if replays and draws.has_noise(self._trial) else found
        else:
            message = f"the restart's loss is {gap:.2%} off, with the same weights, rates and samples before it"
            remedy = "something else is not saved: a counter that the loss depends on, a normaliser, or a generator"
            where = place(where, actual.sites.get("backward", ""))
            yield self._unless_shortened(Finding("fail", "resume-differs", message, where, *losses, remedy))

    def _saves(self) -> Iterator[Finding]:
        """A run that has forgotten its best metric saves a worse model over its best."""
        due, actual = lives.saves(self._onward), lives.saves(self._restart)
        known = {save.path for steps, each in due.items() if steps <= self._anchor for save in each if save.path}
        evaluated = {steps for steps, _ in lives.moments(self._restart[0], EvaluationBegins)}
        for index in sorted(evaluated.intersection(range(1, self._count + self._both_finished))):
            kept = known - {save.path for save in due.get(self._anchor + index, [])}
            for save in (save for save in actual.get(index, []) if save.path in kept):
                message = f"the restart overwrites {save.path.rpartition('/')[2]}, which the run that went on keeps"
                remedy = "save the best metric so far, after it has been updated, and load it"
                where = place(f"after update {index}", save.site)
                yield Finding("fail", "resume-differs", message, where, "a save", "none", remedy)
                return
