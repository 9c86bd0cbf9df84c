"""Each sample gets random numbers of its own, on whichever rank, in whichever worker, and in each epoch."""

from collections.abc import Iterator

from kvproof.guest.protocol.draws import StepDraws
from kvproof.script.judges import data, draws, loader_draws
from kvproof.script.judges.finding import Finding, NeedsMore, Note, Outcome, skipped
from kvproof.script.trial import Trial


def _repeats_samples(trial: Trial) -> bool:
    try:
        outcomes = list(data.judge_coverage(trial.reruns.get("data.coverage", trial)))
    except NeedsMore:
        return False
    findings = (each for each in outcomes if isinstance(each, Finding))
    return any((each.verdict, each.cause) == ("fail", "samples-repeated") for each in findings)


def judge(trial: Trial) -> Iterator[Outcome]:
    if not trial.in_step:
        yield skipped("the ranks took no step together")
        return
    if not all(rank.of(StepDraws) for rank in trial.ranks):
        yield skipped("the event log holds no random draws")
        return
    outcomes = [*draws.judge(trial.readers()), *loader_draws.judge(trial.readers())]
    if any(isinstance(each, Finding) for each in outcomes) and _repeats_samples(trial):
        yield skipped("the samples themselves are repeated, which comes first")
    elif trial.readers().devices == 1 and not outcomes:
        yield skipped("all ranks work on one batch, so they may share its random numbers")
    elif all(isinstance(each, Note) for each in outcomes):
        more = ", or --steps must be raised to see it twice" if trial.together < 2 else ""
        yield skipped(f"the training draws nothing at random for its samples{more}")
    else:
        yield from outcomes
