"""No rank trains on the samples that another evaluates on."""

from collections.abc import Iterator, Sequence

from kvproof.guest.protocol.epochs import LoaderBatch, LoaderUse
from kvproof.guest.protocol.life import Evaluation
from kvproof.model.passing import Pass
from kvproof.script.judges import evaluation, lives
from kvproof.script.judges.finding import Finding, Outcome, skipped
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_FEWEST = 6  # shared samples; fewer may be equal samples in the data
_OWN_SHARE = 0.1  # a rank that evaluates on more of its own training samples means to, or the data has many repeats


def _trained(rank: Trace) -> tuple[set[int], set[int]]:
    """Samples are told apart by the model's inputs, and, since those may be augmented, by their places in a dataset."""
    passes = {(use.site, use.loader, use.epoch) for use in rank.of(LoaderUse) if use.training}
    batches = (each for each in rank.of(LoaderBatch) if (each.site, each.loader, each.epoch) in passes)
    return {row for step in rank.steps for row in step.rows}, {key for each in batches for key in each.keys}


def _evaluated(rank: Trace) -> tuple[set[int], set[int]]:
    events = rank.of(Evaluation)
    return {row for each in events for row in each.rows}, {key for each in events for key in each.keys}


def leaked_by_restart(before: Sequence[Trace], restart: Sequence[Trace]) -> int:
    """Count the samples that a restart evaluates on, and that the run before it had kept for training."""
    counts = []
    for kind in (0, 1):
        trained = set[int]().union(*(_trained(rank)[kind] for rank in before))
        old, new = (set[int]().union(*(_evaluated(rank)[kind] for rank in ranks)) for ranks in (before, restart))
        shared = len(new & trained)
        counts.append(shared if old and shared >= _FEWEST and len(old & trained) <= _OWN_SHARE * shared else 0)
    return max(counts)


def _leak(evaluated: Sequence[set[int]], trained: Sequence[set[int]]) -> tuple[int, int] | None:
    """Return a rank, and how many of its evaluation's samples the others have trained on."""
    for rank, own in enumerate(evaluated):
        shared = len(own & set().union(*trained) - trained[rank])
        if shared >= _FEWEST and len(own & trained[rank]) <= _OWN_SHARE * shared:
            return rank, shared
    return None


@lives.of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    _, ranks = lives.reaching(trial, evaluation.has_evaluated)
    events = [rank.of(Evaluation) for rank in ranks]
    if not any(events):
        yield evaluation.not_reached(ranks)
        return
    rows, keys = zip(*map(_evaluated, ranks), strict=True)
    trained_rows, trained_keys = zip(*map(_trained, ranks), strict=True)
    for evaluated, trained in ((rows, trained_rows), (keys, trained_keys)):
        if found := _leak(evaluated, trained):
            rank, shared = found
            yield Finding(
                "fail",
                "validation-leak",
                f"rank {rank} evaluates on samples that other ranks train on",
                events[rank][0].site,
                f"{shared} of its {len(evaluated[rank])} samples, by step {len(ranks[0].steps)}",
                "none",
                "each rank splits the data in its own way: split it with one seed, before any seeding by rank",
            )
            return
    count = len(set().union(*rows))
    if count < _FEWEST or not all(trained_rows):
        yield skipped("the model's inputs do not tell enough samples apart")
    else:
        yield Pass({"samples": count}, summary="no rank evaluates on samples that only the others train on")
