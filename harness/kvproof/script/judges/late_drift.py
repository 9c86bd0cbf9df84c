"""The ranks' weights stay equal through the long run too, as far as their sizes show."""

from collections.abc import Iterator, Sequence

from kvproof.guest.protocol.life import Trained
from kvproof.model.passing import Pass
from kvproof.script.judges import lives, parting, replicas
from kvproof.script.judges.finding import Finding, Outcome, place
from kvproof.script.judges.metrics import relative_gap
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial


def _in_the_long_run(trial: Trial, ranks: Sequence[Trace]) -> Iterator[Outcome]:
    """An optimizer whose weights differ from its first step on holds each rank's own part of them."""
    replicated: dict[int, bool] = {}
    compared = 0
    for index, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=False)):
        sizes = [event.size for step in steps for event in step.of(Trained)]
        if len(sizes) < len(ranks) or len({step.optimizer for step in steps}) > 1:
            break
        gaps = [relative_gap(sizes[0], size) for size in sizes]
        if replicated.setdefault(steps[0].optimizer, not max(gaps)) and index >= trial.in_step:
            compared += 1
            if max(gaps) > replicas.ROUNDING:
                rank = gaps.index(max(gaps))
                yield Finding(
                    "fail",
                    "weights-drift",
                    "the replicas' weights drift apart, after the steps that were checked closely",
                    place(f"before step {index + 1}", steps[0].sites["step"]),
                    f"the size of rank {rank}'s weights is {gaps[rank]:.2g} (relative) from rank 0's",
                    "equal on all ranks",
                    f"something updates, loads or resets them on some ranks only. --steps {index + 2} names them",
                )
                return
    if compared:
        yield Pass({"later steps": compared}, summary="so do their weights' sizes in the long run")


def judge(trial: Trial) -> Iterator[Outcome]:
    outcomes = list(replicas.judge_drift(trial))
    yield from outcomes
    if not lives.obstacle(trial) and all(isinstance(each, Pass) for each in outcomes):
        ranks = lives.ranks_of(trial, lives.natural(trial))
        # Ranks that take other steps than each other are another check's to report.
        if not (ranks[0].happened("join") or parting.of(ranks) or parting.scalers_disagree(ranks)):
            yield from _in_the_long_run(trial, ranks)
