"""The script joins one job, steps an optimizer, and neither crashes nor hangs."""

from collections.abc import Iterator

from kvproof.script.judges.finding import Finding, passed, place
from kvproof.script.recording import Trace, Trial

_FAILED = ("crashed", "refused")
_STATES = {"returned": "had finished", "stopped": "had taken its steps", "crashed": "crashed"}


def _where(number: int, rank: Trace) -> str:
    moment = f"after step {len(rank.steps)}" if rank.steps else "before the first step"
    return place(moment, f"rank {number}", rank.ending.site)


def _positions(ranks: list[Trace]) -> list[str]:
    """Describe where the ranks are, those in one place together."""
    groups: dict[str, list[str]] = {}
    for number, rank in enumerate(ranks):
        ending = rank.ending
        state = _STATES.get(ending.how, "waits" if ending.communicating else "is")
        stack = f" at {' > '.join(ending.stack)}" if ending.stack else ""
        text = f"{state}{stack} (steps taken: {len(rank.steps)}; last collective: {rank.last_collective or 'none'})"
        groups.setdefault(text, []).append(str(number))
    return [f"rank {', '.join(numbers)} {text}" for text, numbers in groups.items()]


def _hang(trial: Trial, message: str) -> Finding:
    ranks, positions = trial.ranks, _positions(trial.ranks)
    number, waiting = max(enumerate(ranks), key=lambda each: (each[1].ending.communicating, len(each[1].steps)))
    pattern = "a collective is called on some ranks only, or in another order"
    if len({len(rank.steps) for rank in ranks}) > 1 or _batch_counts(trial):
        pattern = "the ranks take unequal numbers of steps: give each as many batches, or use DDP's join()"
    where = _where(number, waiting)
    output = "\n".join([waiting.output, *positions]).strip()
    return Finding("fail", "hang", message, where, "; ".join(positions), pattern=pattern, output=output)


def _batch_counts(trial: Trial) -> list[int]:
    """Return each rank's batches in its first epoch, if they differ."""
    firsts = [rank.epochs[0] for rank in trial.ranks if rank.epochs and rank.epochs[0].complete]
    counts = [epoch.batches for epoch in firsts]
    return counts if len(firsts) == trial.devices and len(set(counts)) > 1 else []


def crashed_after_cut(trial: Trial) -> bool:
    """Ending an epoch early can crash a correct script. Whether it crashes one device too tells them apart."""
    return any(rank.ending.how == "crashed" and rank.happened("epoch-cut") for rank in trial.ranks)


def _survives_cut_alone(trial: Trial, rank: Trace) -> bool:
    """One device that accumulates over more batches has had a longer epoch, and shows nothing."""
    alone = trial.cut_alone
    if alone is None or alone.ending.how not in ("returned", "stopped"):
        return False
    return [step.micro for step in alone.steps[: trial.steps]] == [step.micro for step in rank.steps[: trial.steps]]


def _crash(trial: Trial, number: int) -> Finding:
    rank, alone = trial.ranks[number], trial.alone
    error, where = rank.ending.error, _where(number, rank)
    if rank.ending.how == "refused":
        message = f"the script ignores the world size: {error}. It should take RANK and WORLD_SIZE from its launcher"
        return Finding("error", "world-size-ignored", message, output=rank.output)
    if rank.happened("init-again"):
        return Finding("fail", "repeated-init", f"the script crashed: {error}", where, output=rank.output)
    if alone.ending.how == "crashed" and (alone.ending.error == error or not alone.steps):
        message = f"the script crashed, as it does on one device: {error}"
        hint = "if it is written for GPUs, add --cpu" if "cuda" in error.lower() else ""
        return Finding("error", "script-crashed", message, where, pattern=hint, output=rank.output)
    if "gloo" in rank.output[-600:] and "EnforceNotMet" in rank.output[-600:]:
        return _hang(trial, "the ranks met in collectives that do not match. gloo aborts there, and NCCL would hang")
    if rank.happened("epoch-cut") and not _survives_cut_alone(trial, rank):
        note = f"Rank {number} crashed after its first epoch was ended early, which may be why ({error})."
        return passed(f"all ranks took {trial.in_step} steps", note=f"{note} Raise --steps to run that epoch out.")
    message = f"the script crashed on {trial.devices} devices, and not on one: {error}"
    return Finding("fail", "crash", message, where, "; ".join(_positions(trial.ranks)), output=rank.output)


def _uneven_epochs(trial: Trial) -> Iterator[Finding]:
    counts, first = _batch_counts(trial), trial.ranks[0]
    if counts and not first.happened("join") and not any(rank.epochs[0].trained_to_end for rank in trial.ranks):
        yield Finding(
            "fail" if first.epochs[0].in_plain_loop else "warn",
            "uneven-epochs",
            "the ranks hold unequal numbers of batches, so at the end of the epoch some will wait for ever",
            place("epoch 1", first.epochs[0].site),
            f"{', '.join(map(str, counts))} batches",
            "as many on each rank",
            "pad or trim the shards, or use DDP's join()",
        )


def _stopped_at_different_times(trial: Trial) -> bool:
    """Ranks that count steps differently, or of which only one has a loader, are left waiting by --steps itself."""
    some_cut = len({bool(rank.happened("epoch-cut")) for rank in trial.ranks}) > 1
    return some_cut or bool(trial.ranks[0].happened("join")) or trial.first_uneven_step is not None


def judge(trial: Trial) -> Iterator[Finding]:
    ranks, first = trial.ranks, trial.ranks[0]
    hows = {rank.ending.how for rank in ranks}
    parted = "stopped" in hows and _stopped_at_different_times(trial)
    if failed := [number for number, rank in enumerate(ranks) if rank.ending.how in _FAILED]:
        # A rank that dies takes its peers' connections along.
        yield _crash(trial, min(failed, key=lambda number: "onnection" in ranks[number].ending.error))
    elif ("hung" in hows and not parted) or ("late" in hows and len({rank.ending.communicating for rank in ranks}) > 1):
        yield _hang(trial, "the ranks hang")
    elif "late" in hows:
        message = "the script went past the deadline without a step. If it is only slow, raise --deadline"
        yield Finding("error", "too-slow", message, seen="; ".join(_positions(ranks)), output=first.output)
    elif not any(rank.steps for rank in ranks):
        message = "the script never stepped an optimizer (a torch.optim.Optimizer), so there is nothing to compare"
        yield Finding("error", "no-step", message, output=first.output)
    elif not first.happened("init"):
        message = "the script ignores the world size: it never joins a process group, so each rank trains by itself"
        yield Finding("error", "world-size-ignored", message, output=first.output)
    else:
        yield from _uneven_epochs(trial)
        note = "" if hows == {"returned"} else f"The script was stopped after {trial.steps} steps, before its end."
        if first.happened("join") and trial.in_step < min(trial.steps, max(len(rank.steps) for rank in ranks)):
            note = f"Nothing after step {trial.in_step} was judged: from there, join() covers for uneven inputs."
        yield passed(f"all ranks took {trial.in_step} steps", note=note)
