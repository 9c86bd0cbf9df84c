"""To the script's end, all ranks take the same steps and come to the same collectives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvproof.guest.protocol.script import Change
from kvproof.model.passing import Pass
from kvproof.script.judges import (
    completion,
    decisions,
    lives,
    parting,
    provocations,
    replicas,
    short_runs,
    uneven_epochs,
)
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped
from kvproof.script.judges.lives import LifeRun, natural, of_a_sound_start, ranks_of
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_DUE = "the same steps and collectives on all ranks"


def _crash(trial: Trial, run: LifeRun, number: int) -> Finding:
    ranks = ranks_of(trial, run)
    rank, error = ranks[number], ranks[number].ending.error
    unknown = f"the long run crashed {completion.place_of(number, rank)}"
    if ours := completion.crash_of_our_making(number, rank):
        return ours if ours.cause == "own-fault" else skipped(f"{unknown}: {ours.message}")
    if not trial.baseline.steps:
        return skipped(f"{unknown}, and the script does not run on one device for comparison: {error}")
    control = replace(run, name=f"{run.name}, on one device", purpose="on one device, as far as the crash", devices=1)
    [one] = ranks_of(trial, replace(control, life=replace(run.life, weights=""), share=2 * trial.devices * run.share))
    if one.ending.how == "crashed":
        return skipped(f"{unknown}, and it crashes on one device too: {error}")
    for change in rank.of(Change):
        if change.may_crash and (run.epoch_batches or change not in one.log):
            return skipped(f"{unknown}, perhaps because {change.what}: {error}")
    if not parting.has_finished(one) and len(one.steps) <= trial.devices * (len(rank.steps) + 1):
        return skipped(f"{unknown}, and one device did not get as far within --reach: {error}")
    message = f"the script crashed on {trial.devices} devices, and not on one: {error}"
    seen = "; ".join(completion.positions_of(ranks))
    return Finding("fail", "late-crash", message, completion.place_of(number, rank), seen, output=rank.output)


def _parted(trial: Trial, run: LifeRun, found: parting.Parting) -> Finding:
    ranks = ranks_of(trial, run)
    message = "the ranks hang"
    if short_runs.finished(ranks):
        message = "the ranks end, but have not taken the same steps and collectives"
    elif not any(rank.ending.how == "hung" for rank in ranks):
        message = "the ranks meet in collectives that do not match"
    where = place(parting.moment(found.step) + " in a run with short epochs" * bool(run.epoch_batches), found.site)
    output = "\n".join([ranks[0].output, *completion.positions_of(ranks)]).strip()
    finding = Finding("fail", "ranks-part", message, where, found.seen, _DUE, decisions.REMEDY, output=output)
    if parting.scalers_disagree(ranks):
        pattern = "their loss scalers skip different steps: reduce the gradients before they are unscaled"
        return replace(finding, pattern=pattern)
    skipping = parting.skipped_batches(ranks)
    decision = decisions.find(trial, run, min(found.step, skipping.step) if skipping else found.step, found.step)
    loops = {use.site for rank in ranks for use in short_runs.training_passes(rank)}
    if decision and decision.site in loops:
        finding = replace(finding, pattern="give each rank as many batches, or use DDP's join()")
    if run.epoch_batches and (decision is None or decision.site in loops):  # ending the epochs may have parted them
        finding = replace(finding, verdict="warn", pattern=f"{finding.pattern}. Raise --reach to be sure")
    return decisions.named(finding, decision)


def _skipping(trial: Trial, run: LifeRun) -> Finding | None:
    """A thread that fetches ahead makes the counts differ too, so a branch has to account for them."""
    ranks = ranks_of(trial, run)
    if short_runs.finished(ranks) or not (found := parting.skipped_batches(ranks)):
        return None
    if not (decision := decisions.find(trial, run, found.step, found.step + 1)):
        return None
    message = "a rank skips batches alone, so the ranks will hang when it runs out, unless their loop counts steps"
    where, pattern = f"step {found.step + 1}", f"{decisions.REMEDY}. Raise --reach to be sure"
    return decisions.named(Finding("warn", "ranks-part", message, where, found.seen, _DUE, pattern), decision)


def _ending(trial: Trial, run: LifeRun) -> Finding | None:
    ranks = ranks_of(trial, run)
    number = parting.crashed_by_itself(ranks)
    if number is not None and not parting.mismatch(ranks):
        return _crash(trial, run, number)
    if found := parting.of(ranks):
        return _parted(trial, run, found)
    epochs = [len(short_runs.training_passes(rank)) for rank in ranks]
    if ranks[0].happened("join") and short_runs.finished(ranks) and len(set(epochs)) > 1 and all(epochs):
        message = "the ranks stop after unequal numbers of epochs. join() hides that, and the last ones train alone"
        site, seen = short_runs.training_passes(ranks[0])[0].site, f"{', '.join(map(str, epochs))} epochs, by rank"
        return Finding("fail", "ranks-part", message, site, seen, "as many on each rank", decisions.REMEDY)
    for rank in ranks:
        if rank.ending.how in ("late", "stalled", "unwatched"):
            return skipped(f"the long run got no further: {'; '.join(completion.positions_of(ranks))}")
    return None


def _agreement(ranks: Sequence[Trace], short: Sequence[Trace]) -> Iterator[Outcome]:
    steps = lives.steps_taken(ranks)
    if any(rank.happened("join") for rank in ranks):
        yield Note("Under join() the ranks may take unequal numbers of steps, so their collectives were not compared.")
        compared = {"steps": steps}
    else:
        meetings = parting.Meetings(ranks, (0, 1)).in_log(ranks[0])
        compared = {"steps": steps, "collectives": sum(not each.what.endswith("step") for each in meetings)}
    if all(map(parting.has_finished, ranks)):
        yield Pass(compared, ("steps",), f"the ranks stay together for {steps} steps, to the script's end")
        return
    summary = f"the ranks stay together for the first {steps} steps"
    if short:
        reached = (
            "the script's end" if short_runs.finished(short) else f"epoch {len(short_runs.training_passes(short[0]))}"
        )
        summary += f", and with short epochs up to {reached}"
    yield Pass(compared, ("steps",), summary)
    yield Note(f"The long run was stopped after {steps} steps, before the script's end. A larger --reach goes further.")


@of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    if trial.devices < 2:
        yield skipped("there is only one rank")
        return
    uneven = any(isinstance(each, Finding) for each in uneven_epochs.judge(trial))
    skips = trial.first_uneven_step is not None and replicas.first_split(trial, "gradient")
    if uneven or skips or parting.scalers_disagree(trial.ranks):
        yield skipped("another check has found that the ranks part")
        return
    run = natural(trial)
    if broken := _ending(trial, run):
        yield broken
        if broken.verdict == "skip":
            yield from (each for each in provocations.judge(trial, run) if isinstance(each, Finding))
        return
    short = lives.shortened(trial)
    if short and (broken := _ending(trial, short)):
        yield broken
        if broken.verdict != "skip":
            return
        short = None
    if skipping := _skipping(trial, run):
        yield skipping
        return
    yield from _agreement(ranks_of(trial, run), ranks_of(trial, short) if short else [])
    yield from provocations.judge(trial, short or run)
