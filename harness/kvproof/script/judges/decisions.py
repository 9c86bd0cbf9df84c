"""Names the line at which ranks that have parted decided differently. It takes another run, with the lines traced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps

from kvproof.script.judges import branches, parting, short_runs
from kvproof.script.judges.branches import Decision
from kvproof.script.judges.finding import Finding, Outcome
from kvproof.script.judges.lives import LifeRun, natural, ranks_of
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

REMEDY = "let all ranks decide alike: all-reduce the value or the decision, or broadcast it from one rank"
_STEPS_TRACED = 300  # before the ranks are seen to part, since a skipped batch shows only at the epoch's end
_STEPS_BEYOND = 4
_SLOWER = 3  # a traced run gets this many times the time


def find(trial: Trial, run: LifeRun, step: int, until: int) -> Decision | None:
    """Repeat a run whose ranks part between these steps. Raises `NeedsLife`."""

    def shows(ranks: Sequence[Trace]) -> bool:
        return min(len(rank.steps) for rank in ranks) >= step and parting.mismatch(ranks) is not None

    again = replace(
        run,
        name=f"{run.name}, traced to step {until}",
        purpose="tracing the lines at which the ranks part",
        life=replace(run.life, weights="", traced_from=max(0, step - _STEPS_TRACED)),
        steps=until + _STEPS_BEYOND,
        share=_SLOWER * run.share,
        until=shows,
    )
    ranks = ranks_of(trial, again)
    found = parting.of(ranks)
    pairs = [found.pair] if found else parting.pairs(ranks)
    return next(filter(None, (branches.decision(ranks, pair) for pair in pairs)), None)


def named(finding: Finding, decision: Decision | None) -> Finding:
    if decision is None:
        return finding
    lead = "They decide differently" if decision.is_direct else "They part in a library, after deciding differently"
    return replace(
        finding,
        message=f"{finding.message}. {lead} at {decision.site}: {parting.moment(decision.step)}, {decision.ways}",
        where=f"{finding.where} after the decision at {decision.site}",
    )


def _in_first_steps(trial: Trial) -> Decision | None:
    if parting.scalers_disagree(trial.ranks):  # no line of the script's decides that
        return None
    run, first = natural(trial), trial.ranks[0]
    for cut in first.happened("epoch-cut"):
        run = replace(run, name="first steps", epoch_batches=cut.step * short_runs.batches_per_step(first))
    return find(trial, run, trial.first_uneven_step or trial.together, max(len(rank.steps) for rank in trial.ranks))


def naming(judge: Callable[[Trial], Iterator[Outcome]]) -> Callable[[Trial], Iterator[Outcome]]:
    """Add the deciding line to what a judge of the first steps finds of ranks that have parted."""

    @wraps(judge)
    def explained(trial: Trial) -> Iterator[Outcome]:
        for outcome in judge(trial):
            parted = isinstance(outcome, Finding) and outcome.cause in ("hang", "step-skipped")
            if isinstance(outcome, Finding) and parted and not (trial.no_lives or trial.rank_replays):
                yield named(outcome, _in_first_steps(trial))
            else:
                yield outcome

    return explained
