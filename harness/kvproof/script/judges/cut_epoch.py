"""Clears a script of a crash that came only because kvproof ended its first epoch early."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps

from kvproof.model.passing import Pass
from kvproof.script.judges import completion, lives, short_runs
from kvproof.script.judges.finding import Note, Outcome
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial


def _gets_past_it(ranks: Sequence[Trace]) -> bool:
    return short_runs.finished(ranks) or all(len(short_runs.training_passes(rank)) > 1 for rank in ranks)


def excusing(judge: Callable[[Trial], Iterator[Outcome]]) -> Callable[[Trial], Iterator[Outcome]]:
    """A library that counts an epoch's batches skips its validation, say, and then misses the metric."""

    @wraps(judge)
    def excused(trial: Trial) -> Iterator[Outcome]:
        crash = completion.obstacle(trial)
        is_open = crash is not None and crash.unjudged and trial.in_step == trial.steps and not trial.no_lives
        if is_open and _gets_past_it(lives.reaching(trial, _gets_past_it)[1]):
            yield Note("The script crashed when its first epoch was ended early, and not in a long run.")
            yield Pass({"steps": trial.in_step}, summary=f"all ranks took {trial.in_step} steps")
        else:
            yield from judge(trial)

    return excused
