"""Each step's gradient is the one that one device gets from the same samples and weights, before and after clipping."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvproof.model.passing import Pass
from kvproof.model.record import Series
from kvproof.script import explanations
from kvproof.script.judges import (
    derivative,
    difference,
    loss_size,
    means,
    overflow,
    peers,
    pieces,
    replicas,
    scale,
    split_difference,
    state,
)
from kvproof.script.judges.comparison import Comparison, is_finite, norm, step_of
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, some, unjudged
from kvproof.script.trial import Trial

_AGREES = Pass({"steps": 1})


def _unreduced(trial: Trial, found: replicas.Split) -> Finding:
    step = trial.at(found.index)[0]
    cause = replicas.why_gradients_part(trial, found.index)
    if cause == "step-skipped":
        passes = f"{some((own.micro for own in trial.at(found.index)), 16)} backward passes before it, by rank"
        where, message = place(f"step {found.index + 1}", step.sites.get("step", "")), "some ranks skip a step"
        pattern = "a test of the rank's own loss or gradient decides whether to step: all-reduce the decision"
        return Finding("fail", cause, message, where, passes, "as many on each rank", pattern)
    if cause == "clipping-differs":
        site = next(
            own.sites[kind] for kind in ("clip", "scaling") for own in trial.at(found.index) if kind in own.sites
        )
        where = place(f"step {found.index + 1}", found.names[0], site)
        message, pattern = "the ranks clip one gradient differently", "clip on every rank, to the same limit"
        pattern = explanations.WHOLE_NORM if trial.split.computes_apart else pattern
        return Finding("fail", cause, message, where, found.seen, "equal on all ranks", pattern)
    if trial.split.computes_apart:
        pattern = (
            "each copy of a weight has only its rank's part of the gradient, or is scaled in its own way: "
            "sum it over the ranks that split the tokens or the heads, or over the stages that it is tied across"
        )
        pattern += ". Dropout on activations that each rank has whole needs one seed on all of them" * step.drops_out
    elif len(found.names) < len(step.gradient):
        pattern = "these parameters are left out of the reduction, as when they are made or unfrozen after the DDP wrap"
    elif "manual reduction" in step.sites or "reduction" in step.sites:
        pattern = "after the reduction, a backward pass or the script changes it, or the reduction's result is not used"
    elif trial.ranks[0].happened("wrap"):
        pattern = "DDP never reduced it: the forward pass bypasses the wrapper, or no_sync covers the last pass"
    else:
        pattern = "nothing reduces it: wrap the model in DistributedDataParallel, or all-reduce the gradients"
    where = place(f"step {found.index + 1}", found.names[0], step.sites.get("backward", ""))
    message = "each rank steps with a gradient of its own"
    return Finding("fail", cause, message, where, found.seen, "equal on all ranks", pattern)


def _clips_a_part(trial: Trial, index: int) -> str:
    """Say what the clipping saw, if that was not the whole gradient."""
    steps = trial.at(index)
    if not steps[0].before_clip:
        return ""
    if steps[0].clip_micro < steps[0].micro:
        return "it is clipped before the last pass has been accumulated"
    unreduced = replicas.split(index, [step.before_clip for step in steps])
    return "each rank clips its own gradient before the reduction" if unreduced else ""


def _clipping_bites(step: Comparison) -> bool:
    """Say whether clipping has changed the gradient, which is then no multiple of the ranks' mean before it."""
    if step.ranks[0].clip_micro < step.ranks[0].micro:
        return False
    return step.factor(np.mean([step.vector(own.gradient | own.before_clip) for own in step.ranks], axis=0)) is None


def _first_stage(trial: Trial, index: int) -> Comparison:
    """Clipping hides a wrong size, so look before it wherever it sees the whole gradient."""
    clips = bool(trial.ranks[0].steps[index].before_clip) and not _clips_a_part(trial, index)
    steps = filter(None, [*trial.at(index), step_of(trial.joined_replay, index)])
    return Comparison(trial, index, before_clip=clips and all(is_finite(s.before_clip) for s in steps))


def _judge_step(step: Comparison, *, usual: bool, noise: float) -> Finding | Pass:
    trial, index = step.trial, step.index
    explain = split_difference.judge if trial.split.computes_apart else difference.judge
    partial = _clips_a_part(trial, index) if step.ranks[0].clip_is_finite else ""
    advice = f"{partial}: clip once, after the reduction of the last pass"
    if found := overflow.judge_step(step):
        return found
    if step.joined and not norm(step.actual) + norm(step.expected):
        return skipped(f"the gradient of the loss at {explanations.line_of_loss(step)} is zero, so nothing is learnt")
    if not step.agrees:
        if partial and (step.joined_is_faithful or _clipping_bites(step)):
            return explanations.finding(
                step, "fail", "partial-clipping", "a partial gradient is clipped", advice, "clip"
            )
        outcome = split_difference.clipped_by_hand(step) or explain(step, usual=usual, noise=noise)
        if isinstance(outcome, Finding) or not partial:
            return outcome
    if partial:
        message = "a partial gradient is clipped; so far that has made no difference from one device"
        return explanations.finding(step, "warn", "partial-clipping", message, advice, "clip")
    if step.before_clip and not (final := Comparison(trial, index, before_clip=False)).agrees:
        if final.is_blurred or step.is_reduced_twice:
            return explain(final, usual=usual, noise=noise)
        message = "the gradient is right before clipping, and unlike one device's after it"
        pattern = "the limit, or a scaling after the clipping, depends on the world size"
        if trial.split.layout.data < trial.split.layout.devices:
            pattern = explanations.WHOLE_NORM
        return explanations.finding(final, "fail", "clipping-differs", message, pattern, "clip")
    return _AGREES


def _hidden_mean_of_means(steps: list[Comparison]) -> Iterator[Finding]:
    """In 16 bits, one step's rounding can exceed a mean of means. Over all steps, see which mean one device is at."""
    from_plain = from_weighted = 0.0
    first = None
    for step in steps:
        if step.trial.split.computes_apart:
            return
        if step.precision.endswith("16") and step.agrees and (counts := means.unequal_counts(step)):
            replayed = pieces.replayed(step)
            if not replayed or (weighted := replayed.weighted_by(counts.table)) is None:
                continue
            if norm(step.actual - replayed.mean) < 0.5 * norm(step.actual - weighted):
                first = first or explanations.mean_of_means(step, counts, usual=_rows_are_equal(step))
                from_plain += step.error(replayed.mean, step.expected) ** 2
                from_weighted += step.error(weighted, step.expected) ** 2
    if first and from_weighted < 0.7 * from_plain:
        yield first


def _rows_are_equal(step: Comparison) -> bool:
    return len({own.samples for own in step.ranks}) == 1


def _faults(findings: list[Finding]) -> list[Finding]:
    """Two warnings say that the loss depends on the split. Only the one that fits more steps is given."""
    steps = Counter(found.cause for found in findings)
    rarer = min(("class-weighted-loss", "batch-coupled-loss"), key=steps.__getitem__)
    return [found for found in findings if found.verdict in ("fail", "warn") and found.cause != rarer]


def _unless_of_state(trial: Trial, faults: list[Finding]) -> list[Finding]:
    """A loss that uses state which is not one device's depends on the split, and `replicas.state` says why."""
    follows = ("batch-coupled-loss", "class-weighted-loss")
    if any(found.cause in follows for found in faults) and state.is_at_fault(trial):
        reason = skipped("the reduction is right, but the loss uses state that is not one device's")
        return [reason if found.cause in follows else found for found in faults]
    return faults


def _why_no_replay(trial: Trial) -> str:
    if not trial.is_replayed:
        return f"the script does not train on one device ({trial.baseline.ending.error or 'it took no step'})"
    ending = trial.joined_replay.ending
    if ending.how == "crashed" and step_of(trial.joined_replay, max(0, trial.in_step - 1)) is None:
        return f"the replay on one device crashed ({place(ending.error, ending.site)})"
    return ""


def _unjudged(trial: Trial, reason: str) -> Finding:
    lone = trial.joined_replay if trial.is_replayed else trial.baseline
    message = f"the gradients were not compared with one device's: {reason}"
    return unjudged("gradients", message, output=lone.output if _why_no_replay(trial) else "")


def _evidence(steps: list[Comparison], outcomes: list[Finding | Pass]) -> Iterator[Outcome]:
    joined = [step for step, found in zip(steps, outcomes, strict=True) if found is _AGREES]
    if joined:
        worst = max(joined, key=lambda step: step.error(step.actual, step.expected))
        error = worst.error(worst.actual, worst.expected)
        summary = (
            f"{len(joined)} steps match one device: worst relative error {error:.2g}, "
            f"tolerance {worst.tolerance_of_a_match:.2g} ({worst.precision}, measured spread {worst.spread:.2g})"
        )
        yield Pass({"steps": len(joined)}, summary=summary)
    if steps[0].trial.mirrored:
        yield Note(
            "The script does not train on one device, so in each replay all its ranks were fed the same samples. "
            "A constant by which it multiplies the loss is seen only if that is the device count, or one over it, "
            "and no other constant cancels it."
        )
        if any(step.ranks[0].micro == len(step.ranks) for step in steps):
            yield Note(
                "A step has as many backward passes as there are devices, so a loss that is multiplied by the one "
                "count and divided by the other looks like a plain mean. Check it with another --devices."
            )
    if by_rank := sum(found is difference.RANK_BY_RANK for found in outcomes):
        summary = f"{by_rank} steps match the mean of the ranks' own gradients"
        yield Pass({"steps judged rank by rank": by_rank}, summary=summary)
        yield Note(
            f"{by_rank} steps were judged rank by rank, since {_why_not_joined(steps, outcomes)}. "
            "A loss that couples the batch would not be seen there."
        )


def _why_not_joined(steps: list[Comparison], outcomes: list[Finding | Pass]) -> str:
    step = steps[[found is difference.RANK_BY_RANK for found in outcomes].index(True)]
    ending = step.trial.joined_replay.ending
    if step.joined is None and ending.how == "crashed":
        return f"the script crashed on the joined batch ({place(ending.error, ending.site)})"
    if step.joined_is_faithful and step.joined_has_stand_ins:
        return "the joined replay had to be handed the ranks' data, and gave another gradient"
    if step.joined_is_faithful:
        return "the joined batch's gradient is moved by rounding, or by a batch size that the script fixes"
    return explanations.not_repeated(step) if step.joined else "the joined batch gave no gradient to compare with"


def _gaps(trial: Trial, steps: list[Comparison], outcomes: list[Finding | Pass]) -> Iterator[Outcome]:
    """A step with nothing to compare, such as a skipped update, is harmless while most are judged. No other is."""
    missed = [
        (step, found)
        for step, found in zip(steps, outcomes, strict=True)
        if isinstance(found, Finding) and found.verdict in ("skip", "error")
    ]
    # A loss scaler starts too high on purpose. With a fused optimizer, the steps that it takes to come down are seen.
    settled = next((step.index for step in steps if not step.ranks[0].scaler_skips), 0)
    stepped = Counter(step.ranks[0].optimizer for step in steps[settled:])
    by_optimizer = Counter(step.ranks[0].optimizer for step, _ in missed if step.index >= settled)
    reasons = [found.message for _, found in sorted(missed, key=lambda each: not each[1].unjudged)]
    reason = _why_no_replay(trial) or some(dict.fromkeys(reasons), 2)
    if any(found.unjudged for _, found in missed) or any(2 * by_optimizer[each] > stepped[each] for each in stepped):
        yield _unjudged(trial, f"at {len(missed)} of {len(steps)} steps (from step {missed[0][0].index + 1}), {reason}")
    elif missed:
        yield Note(f"The gradients of {len(missed)} of {len(steps)} steps were not judged: {reason}.")
    if len(steps) < trial.in_step:
        yield _unjudged(trial, f"from step {len(steps) + 1}, the ranks' weights or gradients differ")
    yield from _trained_by_hand(trial)


def _trained_by_hand(trial: Trial) -> Iterator[Outcome]:
    reported = [step for rank in trial.ranks for step in rank.steps]
    held = {name for step in reported for name in step.gradient}  # ranks may share out the updates
    if loose := dict.fromkeys(name for step in reported for name in step.updated_by_hand if name not in held):
        yield _unjudged(trial, f"no optimizer holds {some(loose)}, which the script trains by hand")


def judge(trial: Trial) -> Iterator[Outcome]:
    """Raises `NeedsRankReplays` where the trial has too little to tell."""
    weights, moments = replicas.first_split(trial, "weights"), replicas.state_split(trial)
    equal = weights.index if weights else trial.together
    count = min(equal, trial.in_step)
    if not count:
        yield _unjudged(trial, "the replicas start apart" if weights else "the ranks took no step together")
        return
    yield from peers.judge_idle_clipping(trial)
    # An optimizer may reduce the gradients inside its step. Then the replicas stay together, and the mean is judged.
    parted = replicas.first_split(trial, "gradient")
    if parted and parted.index < equal and (weights or moments or parted.index == trial.together - 1):
        yield _unreduced(trial, parted)
        count = min(count, parted.index)
    if count and derivative.applies(trial):
        yield from derivative.judge(trial, count)
        yield from _trained_by_hand(trial)
        return
    if not (count and trial.is_replayed):
        yield _unjudged(trial, _why_no_replay(trial) or "the ranks' gradients differ from the first step")
        return
    steps = [_first_stage(trial, index) for index in range(count)]
    votes: Counter[int] = Counter()  # by optimizer: the steps that differ, less those that agree
    for step in steps:
        votes[step.ranks[0].optimizer] += -1 if step.agrees else 1
    noise = max(step.spread for step in steps)
    outcomes = [_judge_step(step, usual=votes[step.ranks[0].optimizer] > 0, noise=noise) for step in steps]
    if trial.mirrored:
        outcomes = [
            found if isinstance(found, Finding) else scale.judge_mirrored(step) or found
            for step, found in zip(steps, outcomes, strict=True)
        ]
    shown = [step for step in steps if step.joined]
    norms = [norm(step.actual) for step in shown], [norm(step.expected) for step in shown]
    series = Series("gradient norm", [step.index + 1 for step in shown], [*norms[0]], [*norms[1]])
    faults = _faults([found for found in outcomes if isinstance(found, Finding)])
    for found in _unless_of_state(trial, faults) or _hidden_mean_of_means(steps):
        yield replace(found, series=series if len(shown) > 1 else None)
    if trial.split.layout.pipeline > 1 and not faults:
        for step in [step for step in steps if step.agrees][:3]:
            yield from loss_size.judge_schedule(step)
    elif trial.ranks[0].happened("divides-loss") and not (faults or trial.split.computes_apart):
        # A count of tokens may make one step's weights look so.
        found_at = [list(loss_size.judge_engine(step)) for step in steps if step.agrees]
        yield from found_at[0] if found_at and all(found_at) else ()
    yield from _gaps(trial, steps, outcomes)
    yield from _evidence(steps, outcomes)
