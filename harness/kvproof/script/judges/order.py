"""A shuffled order changes between epochs."""

from collections.abc import Iterator
from itertools import pairwise

from kvproof.guest.protocol.epochs import Epoch, LoaderBatch
from kvproof.model.passing import Pass
from kvproof.script.judges import lives, short_runs
from kvproof.script.judges.finding import Finding, Outcome, place, skipped, some, unjudged
from kvproof.script.trial import Trial

_FEWEST_TO_SHUFFLE = 8  # over all ranks; fewer can repeat their order by chance


def _is_shuffled(epoch: Epoch) -> bool:
    head = epoch.order.head
    descents = sum(later < earlier for earlier, later in pairwise(head))
    return epoch.shuffles or (len(head) >= _FEWEST_TO_SHUFFLE and 0.25 < descents / len(head) < 0.75)


def _same_order(one: Epoch, other: Epoch) -> bool:
    """Epochs that were not listed to their ends are compared by their beginnings."""
    if one.complete and other.complete:
        return one.order.sequence == other.order.sequence
    return one.order.head == other.order.head


def _changes_when_left_alone(trial: Trial) -> bool:
    """A loop that counts its own batches takes an early end for a loader that has run dry, and just starts it again."""
    if trial.no_lives or not trial.ranks[0].happened("epoch-cut"):
        return False
    [rank, *_] = lives.ranks_of(trial, lives.natural(trial))
    passes = [(use.site, use.loader, use.epoch) for use in short_runs.training_passes(rank)[:2]]
    served = [[b.keys for b in rank.of(LoaderBatch) if (b.site, b.loader, b.epoch) == each] for each in passes]
    return len(served) == 2 and any(one != other for one, other in zip(*served, strict=False))


def judge(trial: Trial) -> Iterator[Outcome]:
    for part in (part for parts in trial.epochs for part in parts if part.problem and not part.streams):
        yield unjudged("order", f"the sampler at {part.site} could not be listed ({part.problem})")
    epochs = [parts for parts in trial.epochs if all(part.order.count for part in parts)]
    by_key = {parts[0].key: parts for parts in epochs}
    pairs = [(by_key[key], parts) for parts in epochs if (key := (parts[0].dataset, parts[0].number - 1)) in by_key]
    pairs = [pair for pair in pairs if sum(part.order.count - 1 for part in pair[1]) >= _FEWEST_TO_SHUFFLE]
    for earlier, later in pairs:
        first = later[0]
        if all(map(_same_order, earlier, later)) and _is_shuffled(first) and not _changes_when_left_alone(trial):
            yield Finding(
                "fail" if first.shuffles or first.has_set_epoch else "warn",
                "same-order",
                f"epoch {first.number} repeats the shuffled order of the one before",
                place(f"epoch {first.number}", first.site),
                f"{some(first.order.head[:6], 6)} and so on, on rank 0, both times",
                "another order",
                "call sampler.set_epoch(epoch) before each epoch" if first.has_set_epoch else "its seed never changes",
            )
    if pairs:
        count = len({parts[0].key for pair in pairs for parts in pair})
        yield Pass({"epochs": count}, summary=f"no shuffled order repeats in {count} epochs")
    elif epochs and not any(_is_shuffled(parts[0]) for parts in epochs):
        yield Pass({"indices": sum(len(parts[0].order.head) for parts in epochs)}, summary="the data is not shuffled")
    elif len(epochs) > 1 and any(parts[0].number > 1 for parts in epochs):
        yield skipped("the epochs are so short that their order may repeat by chance")
    else:
        yield skipped("no second epoch was reached" if epochs else "no sampler was seen to feed every rank")
