"""The process group is set up once, and so is each model's reducer."""

from collections.abc import Iterator

from kvproof.guest.protocol.script import Occurrence
from kvproof.model.passing import Pass
from kvproof.script.judges.finding import Finding, Outcome, place, unjudged
from kvproof.script.trial import Trial

_LEAK = 3  # groups of the same ranks, made by one line at different steps


def _where(event: Occurrence) -> str:
    return place(f"after step {event.step}" if event.step else "before the first step", event.site)


def judge(trial: Trial) -> Iterator[Outcome]:
    for rank in trial.ranks:
        inits = rank.happened("init")
        for event in rank.happened("init-again"):
            message = f"init_process_group is called again while the group from {inits[0].site} stands"
            verdict = "fail" if rank.ending.how == "crashed" else "warn"
            pattern = "call it once, or test is_initialized() first"
            yield Finding(verdict, "repeated-init", message, _where(event), pattern=pattern)  # type: ignore[arg-type]
        for event in inits[1:]:
            message = "the process group is destroyed and set up again, which can race for the port under torchrun"
            yield Finding("warn", "repeated-init", message, _where(event), f"{len(inits)} groups", "1")
        for event in rank.happened("wrap-nested"):
            message = "a DistributedDataParallel model is wrapped in another, so each gradient is sent twice"
            yield Finding("fail", "repeated-init", message, _where(event))
        for event in rank.happened("wrap-again"):
            message = "one model is wrapped in DistributedDataParallel again; both reduce it while both exist"
            yield Finding("warn", "repeated-init", message, _where(event))
        made: dict[tuple[str, str], dict[int, Occurrence]] = {}
        for event in rank.happened("group"):
            made.setdefault((event.site, event.detail), {}).setdefault(event.step, event)
        for events in (list(by_step.values()) for by_step in made.values() if len(by_step) >= _LEAK):
            message = "new_group is called again and again for the same ranks, and each call opens more sockets"
            yield Finding("fail", "repeated-init", message, _where(events[1]), f"{len(events)} groups", "1")
    if all(rank.happened("init") for rank in trial.ranks):
        yield Pass({"ranks": trial.devices}, summary="each rank joined one process group")
    else:
        yield unjudged("groups", "some ranks joined no process group")
