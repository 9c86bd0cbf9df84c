"""Clears a script of a crash that came only because kvproof ended its first epoch early."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps

from kvproof.script.judges import completion, lives, short_runs
from kvproof.script.judges.finding import Note, Outcome
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial


def _gets_past_it(ranks: Sequence[Trace]) -> bool:
    return short_runs.finished(ranks) or all(len(short_runs.training_passes(rank)) > 1 for rank in ranks)


def _excuse(trial: Trial) -> str:
    if not trial.no_lives:
        gets_past = _gets_past_it(lives.reaching(trial, _gets_past_it)[1])
        return "The script crashed when its first epoch was ended early, and not in a long run." * gets_past
    first = completion.first_to_fail(trial.ranks)
    ran_out = first is not None and "StopIteration" in trial.ranks[first].ending.error
    return "The script wanted more batches when its first epoch was ended early, so no second one was seen." * ran_out


def excusing(judge: Callable[[Trial], Iterator[Outcome]]) -> Callable[[Trial], Iterator[Outcome]]:
    """A library that counts an epoch's batches skips its validation, say, and then misses the metric."""

    @wraps(judge)
    def excused(trial: Trial) -> Iterator[Outcome]:
        crash = completion.obstacle(trial)
        is_open = crash is not None and crash.unjudged and trial.in_step == trial.steps
        if is_open and (excuse := _excuse(trial)):
            yield Note(excuse)
            yield completion.completed(trial)
        else:
            yield from judge(trial)

    return excused
