"""The ranks hold equal numbers of batches."""

from collections.abc import Iterator

from kvproof.script.judges.finding import Finding, place
from kvproof.script.trial import Trial


def batch_counts(trial: Trial) -> list[int]:
    """Return each rank's batches in its first epoch, if they differ."""
    firsts = [rank.epochs[0] for rank in trial.ranks if rank.epochs and rank.epochs[0].complete]
    counts = [epoch.batches for epoch in firsts]
    return counts if len(firsts) == trial.devices and len(set(counts)) > 1 else []


def judge(trial: Trial) -> Iterator[Finding]:
    counts, first = batch_counts(trial), trial.ranks[0]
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
