"""Each optimizer step moves the weights as it does on one device, from the same weights, gradient and settings."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from kvproof.guest.protocol.updates import Stepped
from kvproof.model.passing import Pass
from kvproof.script.judges import loss_scaling, replicas
from kvproof.script.judges.comparison import Comparison, Vector, is_finite, norm
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, some
from kvproof.script.judges.moves import Move, Moves
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_FEWEST_CHANGES = 3  # between steps, that differ from one device's own. A tie may be tipped once or twice
_LARGE = 0.05  # of a step. Rounding can tip a sign or a threshold in a few elements, now and then
_OTHER_FORMULA = 0.01  # two implementations of one optimizer may place eps differently
_SAME_NOISE = 0.1  # relative, in size
_NOISE_DEVIATIONS = 4


@dataclass(frozen=True)
class _Step:
    index: int
    gradient: Comparison
    ends: list[Stepped]  # by rank
    one: Stepped
    moves: list[Move]
    unreduced: bool  # the optimizer got each rank's own gradient

    @property
    def misfits(self) -> list[Move]:
        return [move for move in self.moves if move.differs]

    @property
    def error(self) -> float:
        actual, expected = _joined(self.moves)
        return Comparison.error(actual, expected)

    @property
    def other_settings(self) -> list[str]:
        own, other = self.ends[0].settings, self.one.settings
        return [key for key in own if key in other and set(own[key]) - set(other[key])]

    def factor(self) -> float | None:
        """Return the one factor between the updates that differ."""
        actual, expected = _joined(self.misfits)
        factor = float(actual @ expected) / (norm(expected) ** 2 or math.inf)
        fits = (norm(m.actual - factor * m.expected) <= max(factor, 1) * m.tolerance for m in self.misfits)
        return factor if norm(expected) and all(fits) else None

    def rate_makes_up(self) -> bool:
        """Say whether the update is one device's at its own rate: an optimizer that sums is given 1/N of that."""
        own, other = (end.settings.get("lr", [0.0])[0] for end in (self.ends[0], self.one))
        factor = self.factor()
        return bool(own and factor and own != other and math.isclose(factor, other / own, rel_tol=1e-2))


def _joined(moves: list[Move]) -> tuple[Vector, Vector]:
    return np.concatenate([move.actual for move in moves]), np.concatenate([move.expected for move in moves])


def _steps(trial: Trial, moves: Moves, count: int) -> tuple[list[_Step], str]:
    """Return the steps that can be compared, and why the rest cannot. An optimizer's state carries a difference on."""
    steps, lost, reason = [], set(), ""
    for index in range(count):
        own = trial.at(index)
        if own[0].optimizer in lost or all(step.scaler_skips for step in own):
            continue
        if not moves.has(index):  # the step goes on, with another call of its closure, or the replay has ended
            reason = reason or ("" if index < max(moves.joined, default=0) else "the replay on one device ended early")
            continue
        gradient, ends = Comparison(trial, index, before_clip=False), [each[index] for each in moves.ranks]
        unreduced = replicas.split(index, [step.gradient for step in own]) is not None
        step = _Step(index, gradient, ends, moves.joined[index], list(moves.at(index)), unreduced)
        # The replay was handed the ranks' gradient. An optimizer of the script's own may also look at the batch.
        handed = all(name in gradient.names and any(name in end.held for end in ends) for name in step.one.held)
        sound = gradient.agrees or (not unreduced and handed and (ends[0].stock or gradient.joined_is_faithful))
        lost_update = all(move.afterwards for move in step.misfits)
        if not all(is_finite(each.gradient) for each in own) or (step.misfits and not (sound or lost_update)):
            lost.add(own[0].optimizer)
            reason = reason or f"the gradient of step {index + 1} could not be matched with one device's"
        else:
            steps.append(step)
    return steps, reason


def _difference(step: _Step, first: _Step) -> Finding:
    """`first` is the optimizer's first step, at which its settings are still the script's own."""
    misfits, end, factor = step.misfits, step.ends[0], step.factor()
    actual, expected = _joined(misfits)
    site = end.communicates if ":" in end.communicates else ""
    where = place(f"step {step.index + 1}", misfits[0].name, site or step.gradient.sites.get("step", ""))
    seen = (
        f"norm {norm(actual):.4g}, relative error {Comparison.error(actual, expected):.2g}; "
        f"{len(misfits)} of {len(step.moves)} parameters differ"
    )
    allowed = math.hypot(*(move.tolerance for move in misfits)) / (norm(expected) or 1.0)
    found = Finding("fail", "update-differs", "", where, seen, f"norm {norm(expected):.4g}, within {allowed:.2g}")
    if not norm(actual):
        message = f"the ranks never apply the update of {some(move.name for move in misfits)}"
        pattern = "each weight needs one owner that updates it, and must be broadcast from that same rank"
        return replace(found, cause="update-lost", message=message, pattern=pattern)
    if all(move.by_both for move in misfits):
        message = "what the script does to the weights between two steps is not what it does on one device"
        pattern = "a norm, a mean or a selection is taken over one rank's shard, and not over the whole weight"
        return replace(found, message=message, pattern=pattern)
    if factor and (size := step.gradient.named_factor(factor)):
        pattern = "the step sums what it should average, or scales by the world size. Set a scaled rate in its groups"
        found = replace(found, cause="update-factor", message=f"the update is {size}", pattern=pattern)
    elif all(move.afterwards for move in misfits):
        message = "the ranks change the weights after the step, and one device does not"
        pattern = "what shares out the updated weights takes them from the wrong rank, or mixes in stale ones"
        return replace(found, message=message, pattern=pattern)
    elif step.unreduced and end.compresses:
        message = "the optimizer compresses each rank's own gradient, so its step depends on how the batch is split"
        pattern = "signs, quantised values or the largest elements are combined, as some methods intend"
        return replace(found, verdict="warn", cause="compressed-update", message=message, pattern=pattern)
    else:
        pattern = "inside step(), a norm or a matrix is taken from one rank's shard, or a term follows the world size"
        if step.unreduced:
            pattern = "average the gradients first: step() sums them, or clips or normalises each rank's own"
        message = f"the step of {end.kind} is not one device's, for the same weights and gradient"
        found = replace(found, message=message, pattern=pattern)
    # Settings that the replay cannot be given may have been rescaled on purpose, or to make up for a sum.
    doubtful = [key for key in first.other_settings if key not in end.handed or (step.unreduced and key != "lr")]
    if doubtful or "lr" not in end.settings:
        because = f"its {some(doubtful)} follows the device count" if doubtful else "its groups hold no learning rate"
        return replace(found, verdict="warn", message=f"{found.message}; that may be meant, since {because}")
    return found


def _noise(steps: list[_Step]) -> Iterator[Outcome]:
    """Ranks that share out the draws make other noise than one device, and only its size can be compared."""
    squares, elements = np.zeros(2), {}
    for step in steps:
        for name, size in step.one.moved.items():
            if sizes := [end.moved[name] for end in step.ends if name in end.moved]:
                squares += max(sizes) ** 2, size**2
                elements[name] = step.one.sizes[name]
    end = steps[0].ends[0]
    if not squares[1]:
        yield skipped(f"{end.kind} draws random numbers in its step, and one device could not repeat them")
        return
    ratio = math.sqrt(squares[0] / squares[1])
    tolerance = _SAME_NOISE + _NOISE_DEVIATIONS / math.sqrt(sum(elements.values()) * len(steps))
    if math.isclose(ratio, 1, rel_tol=tolerance):
        yield Pass({"noisy updates": len(steps)}, summary=f"{len(steps)} noisy updates have one device's size")
        yield Note(f"{end.kind} draws random numbers in its step, so only the size of its updates was compared.")
    else:
        message = f"{end.kind} draws noise in its step, and its updates have another size than on one device"
        where = place(f"step {steps[0].index + 1}", steps[0].gradient.sites.get("step", ""))
        pattern = "noise that each of N ranks draws grows by the root of N in a sum, and shrinks by it in a mean"
        due = f"the same size, within {tolerance:.2g}"
        yield Finding("warn", "update-differs", message, where, f"{ratio:.3g} x one device's norm", due, pattern)


def _is_explained(step: _Step) -> bool:
    """Say whether a difference may come from a reduction in 16 bits, or from another class on one device."""
    narrow = step.unreduced and step.ends[0].precision and step.error < 4 * _LARGE
    return bool(narrow) or (step.ends[0].kind != step.one.kind and step.error < _OTHER_FORMULA)


def _regrouped(step: _Step) -> Iterator[Finding]:
    """The replay steps with the ranks' settings, so see by itself whether each weight is in the group that it should.

    A recipe may rescale a setting with the device count. It does not turn one off, or swap those of two groups.
    """
    still = {move.name for move in step.moves if not norm(move.expected)}
    trained = [name for name in step.gradient.names if name not in still]  # a large weight has no move
    for end in (end for end in step.ends if end.kind == step.one.kind):
        for key in ("weight_decay", "lr"):
            pairs = {
                name: (end.grouped[name][key], step.one.grouped[name][key])
                for name in trained
                if key in end.grouped.get(name, {}) and key in step.one.grouped.get(name, {})
            }
            same_groups = end.settings.get(key) == step.one.settings.get(key)
            names = [
                name
                for name, (own, due) in pairs.items()
                if own != due and (same_groups or (key == "weight_decay" and not (own and due)))
            ]
            if names:
                message = f"the ranks put {some(names)} into another parameter group than one device does"
                where = place(f"step {step.index + 1}", names[0], step.gradient.sites.get("step", ""))
                seen, due = (f"{key} {value:.4g}" for value in pairs[names[0]])
                pattern = "choose the groups before the model is wrapped or split, which changes names and dimensions"
                yield Finding("fail", "update-differs", message, where, seen, due, pattern)


def _one_optimizer(steps: list[_Step]) -> Iterator[Outcome]:
    regrouped = [next(_regrouped(step), None) for step in steps if step.one.grouped]
    if regrouped and regrouped[-1]:
        yield next(filter(None, regrouped))
        return
    differing = [step for step in steps if step.misfits and not step.rate_makes_up()]
    if differing and any(end.draws for step in steps for end in step.ends):
        yield from _noise(steps)
        return
    # What changes weights between two steps only now and then, such as a load of the best ones, is no update.
    afterwards = [step for step in differing if all(move.afterwards for move in step.misfits)]
    rare = {step.index for step in afterwards if 2 * len(afterwards) < len(steps) - 1}
    by_both = {step.index for step in afterwards if all(move.by_both for move in step.misfits)}
    rare -= by_both if len(by_both) >= _FEWEST_CHANGES else set()
    faults = [step for step in differing if step.index not in rare and not _is_explained(step)]
    large = [step for step in faults if step.error > _LARGE]
    if large or 3 * len(faults) > len(steps):
        yield _difference(faults[0] if 3 * len(faults) > len(steps) else large[0], steps[0])
        return
    if differing:
        yield Note(
            f"The updates of {len(differing)} of {len(steps)} steps were not judged: they differ from one device's by "
            f"at most {max(step.error for step in differing):.2g}, too seldom or too little to rule out rounding, "
            "or a change that the script makes between two steps."
        )
    left = {step.index for step in differing}
    matched = [step for step in steps if step.index not in left and any(m.matches or m.differs for m in step.moves)]
    if matched:
        weights = len({move.name for step in matched for move in step.moves if move.matches or move.differs})
        summary = f"{len(matched)} steps of {steps[0].ends[0].kind} move {weights} weights as on one device"
        yield Pass({"updates": len(matched)}, summary=summary)
    if keys := [key for key in steps[0].other_settings if key in steps[0].ends[0].handed]:
        ends = steps[0].ends[0], steps[0].one
        values = (
            f"{key} {' against '.join(some(dict.fromkeys(f'{v:.4g}' for v in e.settings[key])) for e in ends)}"
            for key in keys
        )
        yield Note(f"The optimizer's settings differ from one device's ({'; '.join(values)}), which is taken as meant.")
    if left_out := max(step.one.left_out for step in steps):
        yield Note(f"The updates of {left_out} weights of 2^20 elements or more were not compared, to save memory.")


def _last_step(trial: Trial, moves: Moves) -> Iterator[Finding]:
    """No later step shows ranks that part in their last."""
    index = trial.together - 1
    if index < 1 or not all(index in ends for ends in moves.ranks):
        return
    splits = [
        at
        for at in moves.ranks[0]
        if all(at in ends for ends in moves.ranks) and replicas.split(at, [ends[at].after for ends in moves.ranks])
    ]
    optimizers = [step.optimizer for step in trial.ranks[0].steps]
    reduced = not replicas.split(index, [step.gradient for step in trial.at(index)])
    found = replicas.split(index, [ends[index].after for ends in moves.ranks])
    if found and splits == [index] and reduced and optimizers[index] in optimizers[:index]:
        where = place(f"step {index + 1}", found.names[0], trial.at(index)[0].sites.get("step", ""))
        message, pattern = "the last step parts the ranks' weights", "something in step() depends on the rank"
        yield Finding("fail", "update-differs", message, where, found.seen, "equal on all ranks", pattern)


def _updates(trial: Trial, count: int) -> Iterator[Outcome]:
    moves = Moves(trial)
    if count == trial.in_step:
        yield from _last_step(trial, moves)
    if not moves.ranks[0]:
        large = any(end.left_out for end in trial.ranks[0].of(Stepped))
        yield skipped("all weights have 2^20 elements or more" if large else "the log holds no optimizer's update")
        return
    if not trial.baseline.steps:
        yield skipped("the script does not train on one device, so there is no step to compare with")
        return
    steps, reason = _steps(trial, moves, count)
    optimizers = Counter(step.gradient.ranks[0].optimizer for step in steps)
    outcomes = [
        found
        for optimizer in optimizers
        for found in _one_optimizer([step for step in steps if step.gradient.ranks[0].optimizer == optimizer])
    ]
    yield from outcomes
    if count < trial.in_step:
        yield skipped(f"the ranks part at step {count + 1}")
    elif reason or all(isinstance(found, Note) for found in outcomes):
        yield skipped(reason or "no step moved a weight by more than rounding, from the same start as on one device")


def _with_a_replay(trial: Trial) -> Trial:
    """Where the batches cannot be joined, rank 0's replay will do, if rank 0 has the whole gradient."""
    again = trial.reruns.get("equivalence.gradient")
    if len(trial.joined_replay.steps) >= trial.in_step or not (again and again.rank_replays):
        return trial
    gradients = [[step.gradient for step in again.at(index)] for index in range(again.in_step)]
    if again.in_step < trial.in_step or any(own != each[0] for each in gradients for own in each):
        return trial
    return structs.replace(again, joined_replay=again.rank_replays[0], perturbed_replay=Trace())


def judge(trial: Trial) -> Iterator[Outcome]:
    """Raises `NeedsScalerProbe`. Steps that part the ranks are left to the checks of the gradient and of drift."""
    parted, uneven = replicas.first_split(trial, "weights"), trial.first_uneven_step
    count = min(trial.in_step, trial.in_step if uneven is None else uneven)
    if parted:  # it is seen at the next step of the optimizer that caused it
        steps = trial.ranks[0].steps
        causes = [at for at in range(parted.index) if steps[at].optimizer == steps[parted.index].optimizer]
        count = min(count, max(causes, default=0))
    yield from loss_scaling.judge(trial, together=count == trial.in_step)
    yield from _updates(_with_a_replay(trial), count)
