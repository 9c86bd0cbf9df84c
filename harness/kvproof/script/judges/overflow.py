"""Gradients that are not finite. Only an overflow on which the update is skipped is harmless."""

from kvproof.script import explanations
from kvproof.script.judges.comparison import Comparison, is_finite, step_of
from kvproof.script.judges.finding import Finding, place, skipped, some, unjudged

_PATTERN = "a rank may divide by a count of 0, or overflow without a loss scaler"


def _makes_no_update(step: Comparison) -> bool:
    """A fused optimizer is told to skip the step. Any other that does so shows it by its weights at the next."""
    own = step.ranks[0]
    later = (each for each in step.trial.ranks[0].steps[step.index + 1 :] if each.optimizer == own.optimizer)
    after = next((each.weights for each in later), {})
    unchanged = bool(after) and is_finite(after) and after.items() <= own.weights.items()
    return all(each.scaler_skips for each in step.ranks) or unchanged


def judge_step(step: Comparison) -> Finding | None:
    """Return None if the ranks' gradient and one device's are both finite, and no step was wrongly lost before."""
    trial, finite = step.trial, all(is_finite(own.gradient) for own in step.ranks)
    skips = [event.step for rank in trial.ranks for event in rank.happened("scaler-skip")]
    replay = step_of(trial.joined_replay, step.index)
    no_update = not finite and _makes_no_update(step)
    undefined = [rank for rank, own in enumerate(step.ranks) if own.undefined]
    if undefined and (no_update or step.index in skips):
        if step.joined and step.joined_is_faithful and not step.joined.undefined:
            message = "the ranks skip an update that one device makes, and no overflow explains it"
            where = place(f"step {step.index + 1}", step.sites.get("loss") or step.sites.get("backward", ""))
            seen = f"a loss or gradient that is not finite on rank {undefined[0]}"
            return Finding("fail", "gradient-differs", message, where, seen, "a finite one", _PATTERN)
        if not (replay and replay.undefined):
            return unjudged("gradients", "a step was skipped for a loss or gradient that is not finite")
    if no_update:
        return skipped("the gradient overflowed, and the update was skipped")
    skipped_by_rank = [sum(each.step == step.index for each in rank.happened("scaler-skip")) for rank in trial.ranks]
    if not finite and len(set(skipped_by_rank)) > 1:
        message, where = "some ranks' loss scalers skip a step", place(f"step {step.index + 1}", step.sites["step"])
        seen = f"{some(skipped_by_rank, 16)} skips before it, by rank, and a gradient that is not finite"
        pattern = "reduce the gradients before scaler.unscale_() or scaler.step() looks for an overflow"
        return Finding("fail", "step-skipped", message, where, seen, "as many on each rank", pattern)
    if not finite:
        if step.joined_is_faithful:
            message = "the gradient is not finite, and one device's is"
            return explanations.finding(step, "fail", "gradient-differs", message, _PATTERN, "loss")
        return unjudged("gradients", "the gradient is not finite")
    overflows = skips or any(own.scaler_skips for own in trial.ranks[0].steps)
    if overflows and replay and not is_finite(replay.gradient):
        return skipped("the loss scaler of one device overflowed at another step than the ranks'")
    return None
