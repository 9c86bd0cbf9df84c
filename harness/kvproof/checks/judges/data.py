"""Judges which samples a sampler dealt out, and in what order."""

from collections import Counter
from itertools import pairwise, zip_longest

from kvproof.checks.judges.observations import evidence
from kvproof.guest.protocol import observations
from kvproof.guest.protocol.training_scenario import Batch, Fit, Pass, Refit, Window
from kvproof.model.errors import CannotTell
from kvproof.model.finding import Finding
from kvproof.model.history import History, Place
from kvproof.model.offer import Capabilities

Epoch = list[list[list[int]]]  # by replica, then batch


def served(history: History, operation: int, fit: Fit, ranks: int, replicas: int, leg: str = "served") -> list[Epoch]:
    """Where several ranks read one replica's batches, the first of them speaks for all."""
    batches: list[observations.ServedBatch] = []
    for rank in range(ranks):
        own, told = evidence(history, Place(operation, 0, rank, observations.served(leg))), {b.replica for b in batches}
        batches += [batch for batch in own if batch.replica not in told]
    count = max([fit.epochs, *(batch.epoch + 1 for batch in batches)])
    epochs: list[Epoch] = [[[] for _ in range(replicas)] for _ in range(count)]
    for batch in batches:
        epochs[batch.epoch][batch.replica].append(batch.samples)
    return epochs


def judge_peers(history: History, operation: int, ranks: int, leg: str) -> Finding | None:
    """Ranks that report batches of one replica must report the same."""
    firsts: dict[int, tuple[int, list[int]]] = {}
    for rank in range(ranks):
        batches = evidence(history, Place(operation, 0, rank, observations.served(leg)))
        for replica in sorted({batch.replica for batch in batches}):
            own = [sample for batch in batches if batch.replica == replica for sample in batch.samples]
            first, expected = firsts.setdefault(replica, (rank, own))
            if own != expected:
                message = f"ranks {first} and {rank} work on replica {replica}'s batches, and read different ones"
                return Finding("fail", "batches-apart", message, f"rank {rank}", _listed(own), _listed(expected))
    return None


def windows(epoch: Epoch, accumulation: int) -> list[Window]:
    """Group an epoch's batches as the updates should have taken them."""
    passes = [
        tuple(Batch(tuple(own[index]) if index < len(own) else ()) for own in epoch)
        for index in range(max(map(len, epoch)))
    ]
    return [tuple(passes[first : first + accumulation]) for first in range(0, len(passes), accumulation)]


def _padding(fit: Fit, replicas: int, offer: Capabilities) -> int:
    """Return how many repeats are added. They even the replicas out, so a lone replica has none."""
    if replicas == 1 or (fit.drop_last and offer.conventions.drop_last == "unpadded"):
        return 0
    multiple = {"none": 1, "replicas": replicas, "batches": replicas * fit.batch_size}[offer.conventions.padding]
    return -fit.samples % multiple


def expected_samples(fit: Fit, replicas: int, offer: Capabilities) -> int:
    """Return how many samples an epoch serves, padding included."""
    step = replicas * fit.batch_size if fit.drop_last else 1
    return (fit.samples + _padding(fit, replicas, offer)) // step * step


def expected_updates(fit: Fit, replicas: int, offer: Capabilities) -> int:
    return fit.epochs * -(-expected_samples(fit, replicas, offer) // (replicas * fit.batch_size * fit.accumulation))


def _listed(samples: list[int]) -> str:
    return ", ".join(map(str, samples[:12])) + (", ..." if len(samples) > 12 else "")


def judge_coverage(epochs: list[Epoch], fit: Fit, offer: Capabilities) -> Finding | None:
    expected = expected_samples(fit, len(epochs[0]), offer)
    distinct = expected - _padding(fit, len(epochs[0]), offer)  # at least: repeats may be dropped
    for number, epoch in enumerate(epochs, 1):
        times = Counter(sample for own in epoch for batch in own for sample in batch)
        missing = [sample for sample in range(fit.samples) if sample not in times]
        repeated = sorted(sample for sample, count in times.items() if count > 1 or not 0 <= sample < fit.samples)
        if number <= fit.epochs and times.total() == expected and fit.samples - len(missing) >= distinct:
            continue
        notes = [f"{what}: {_listed(own)}" for what, own in (("never served", missing), ("repeated", repeated)) if own]
        same = len(epoch) > 1 and all(own == epoch[0] for own in epoch)
        pattern = "every replica was dealt the same samples" if same and times else "; ".join(notes)
        cause = "samples-dropped" if len(times) < distinct else "samples-repeated"
        actual, wanted = f"{times.total()} served, {len(times)} distinct", f"{expected} served, {distinct} distinct"
        message = f"epoch {number} did not serve each of {fit.samples} samples once, apart from declared padding"
        return Finding("fail", cause, message, f"epoch {number}", actual, wanted, pattern)
    return None


def judge_order(epochs: list[Epoch], fit: Fit) -> Finding | None:
    orders = [[[sample for batch in own for sample in batch] for own in epoch] for epoch in epochs]
    for number, order in enumerate(orders, 1):
        unsorted = [replica for replica, own in enumerate(order) if own != sorted(own)]
        if fit.shuffle and not unsorted:
            message = f"shuffling was asked for, and epoch {number} came in order"
            return Finding("fail", "not-shuffled", message, f"epoch {number}", _listed(order[0]), "a shuffled order")
        if not fit.shuffle and unsorted:
            where, own = f"epoch {number}, replica {unsorted[0]}", order[unsorted[0]]
            message = f"no shuffling was asked for, and {where} was shuffled"
            return Finding("fail", "shuffled", message, where, _listed(own), _listed(sorted(own)))
    for number, (earlier, later) in enumerate(pairwise(orders), 2):
        if fit.shuffle and earlier == later:
            message, pattern = (
                f"epoch {number} repeats the order of the one before",
                "the sampler is not told the epoch",
            )
            return Finding(
                "fail", "same-order", message, f"epoch {number}", _listed(later[0]), "another order", pattern
            )
    return None


def _passes(epochs: list[Epoch], accumulation: int, *, after: int = 0) -> list[Pass]:
    whole_run = [window for epoch in epochs for window in windows(epoch, accumulation)]
    return [batches for window in whole_run[after:] for batches in window]


def _reading(resumed: list[Pass], expected: list[Pass], whole: list[Pass]) -> str:
    if resumed == whole:
        return "the data started again from the beginning"
    if resumed == whole[len(whole) - len(resumed) :]:
        shift = len(resumed) - len(expected)
        return f"{abs(shift)} batch(es) of each replica were {'served again' if shift > 0 else 'passed over'}"
    return "the place is right, and the order is another" if len(resumed) == len(expected) else ""


def judge_position(served_epochs: list[Epoch], resumed_epochs: list[Epoch], refit: Refit) -> Finding | None:
    """The resumed run must serve what the whole run served after its checkpoint."""
    accumulation = refit.fit.accumulation
    expected, resumed = _passes(served_epochs, accumulation, after=refit.after), _passes(resumed_epochs, accumulation)
    if not expected:
        raise CannotTell(f"the scenario is not legal: no batch is left after update {refit.after}")
    for number, (actual, wanted) in enumerate(zip_longest(resumed, expected, fillvalue=()), 1):
        for replica, (one, other) in enumerate(zip_longest(actual, wanted, fillvalue=Batch(()))):
            if one != other:
                where = f"batch {number} after the checkpoint of update {refit.after}, replica {replica}"
                shown = [_listed(list(batch.samples)) or "no batch" for batch in (one, other)]
                pattern = _reading(resumed, expected, _passes(served_epochs, accumulation))
                message = f"{where} is not the one that the uninterrupted run served"
                return Finding("fail", "position-lost", message, where, shown[0], shown[1], pattern)
    return None
