"""An epoch serves each sample to one rank, apart from padding, and a shuffled order changes between epochs."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, pairwise

from kvproof.script.judges.finding import Finding, passed, place, skipped, some
from kvproof.script.recording import Epoch, Trial

_FEWEST_TO_SHUFFLE = 8  # over all ranks; fewer can repeat their order by chance
_FEWEST_STEPS = 5  # for an overlap that never changes to be more than chance
_SAME = "each rank needs a shard of its own, as from a DistributedSampler"


def _epochs(trial: Trial) -> list[list[Epoch]]:
    """Return the epochs that every rank reported, each as the ranks' parts."""
    by_rank = [{epoch.key: epoch for epoch in rank.epochs} for rank in trial.ranks]
    return [[own[key] for own in by_rank] for key in by_rank[0] if all(key in own for own in by_rank)]


def _alone(trial: Trial, epoch: Epoch) -> Epoch | None:
    return next((own for own in trial.alone.epochs if own.dataset == epoch.dataset and own.complete), None)


def _identities(trial: Trial, parts: list[Epoch]) -> str:
    """Name the field that tells samples apart across the ranks, if one covers the whole epoch."""
    if not all(part.complete for part in parts):
        return ""
    if (fingerprint := (_alone(trial, parts[0]) or parts[0]).fingerprint) and {p.fingerprint for p in parts} == {
        fingerprint
    }:
        return "samples"
    return "contents" if all(part.contents for part in parts) else ""


def _twins(sequences: list[list[int]]) -> tuple[int, int] | None:
    pairs = combinations(range(len(sequences)), 2)
    return next(((a, b) for a, b in pairs if sequences[a] == sequences[b] and len(set(sequences[a])) > 1), None)


def _slices_its_batches(trial: Trial, parts: list[Epoch]) -> bool:
    """Say whether each rank takes only its share of a batch that all of them load."""
    firsts, alone = trial.at(0), _alone(trial, parts[0])
    rows = sum(step.samples / max(1, step.micro) for step in firsts)
    rows_per_sample = 1.0  # not so where a batch is split into passes, or joined with a second view of itself
    if alone and alone.largest_batch and (own := trial.alone.steps[:1]) and own[0].samples:
        rows_per_sample = own[0].samples / max(1, own[0].micro) / alone.largest_batch
    whole = math.isclose(rows, rows_per_sample * parts[0].largest_batch)
    return whole and _twins([step.rows for step in firsts]) is None


def _sliced_again(trial: Trial, parts: list[Epoch]) -> Iterator[Finding]:
    """The ranks slice their batches, which is right only if each of them loads one device's whole epoch."""
    alone = _alone(trial, parts[0]) or Epoch(site="")
    size, loaded = len(alone.samples), max(len(part.samples) for part in parts)
    if all(part.complete for part in parts) and 0 < loaded * trial.devices < size + trial.devices and loaded < size:
        yield Finding(
            "fail",
            "samples-dropped",
            "samples that one device trains on reach no rank",
            place(f"epoch {parts[0].number}", parts[0].site),
            f"about {loaded} of {size} samples reach the model",
            "each once, but for a last short batch",
            "the data is sharded twice: each rank loads a shard, and then takes a slice of each batch",
        )


def _judge_epoch(trial: Trial, parts: list[Epoch], field: str) -> Finding | None:
    first, devices = parts[0], trial.devices
    where = place(f"epoch {first.number}", first.site)
    served = Counter(sample for part in parts for sample in getattr(part, field))
    alone = _alone(trial, first) or Epoch(site="")
    if len(set(alone.samples)) < len(alone.samples):
        return None  # drawn with replacement, so repeats and gaps are due
    due = Counter(getattr(alone, field))
    # Where one device serves equal samples, they are in the data.
    repeated = sum(max(0, times - max(1, due[sample])) for sample, times in served.items())
    if due and max(due.values()) > 1 and not served.keys() <= due.keys():
        return None  # equal samples are common, and each rank has data of its own
    distinct = served.total() - repeated
    size = max(distinct, due.total(), len(alone.samples))
    dropped, batch = size - distinct, devices * max(part.largest_batch for part in parts)
    seen = f"{served.total()} samples served: {repeated} repeats, and {dropped} of {size} never served"
    padded = not dropped and served.total() <= -(-size // batch) * batch and repeated < size
    mostly_dropped = dropped >= max(batch, 4 * repeated)  # short shards are padded too
    if repeated >= devices and not (padded or mostly_dropped):
        pattern = f"every rank goes through the whole dataset: {_SAME}"
        if any(len(getattr(part, field)) < size - batch for part in parts) or dropped >= devices:
            pattern = "the shards overlap: all ranks must shuffle and split with one seed, then take different parts"
        message = "samples are served to more than one rank in an epoch"
        return Finding("fail", "samples-repeated", message, where, seen, "each once, but for padding", pattern)
    if dropped >= batch or (dropped >= devices and dropped >= distinct):
        twice = abs(distinct * devices - size) <= batch * devices
        pattern = "the data is sharded twice" if twice else "the shards do not cover the data"
        message, owed = "samples that one device trains on reach no rank", "each once, but for a last short batch"
        return Finding("fail", "samples-dropped", message, where, seen, owed, pattern)
    return None


def _streamed_whole(trial: Trial, parts: list[Epoch]) -> Iterator[Finding]:
    """Ranks that each stream as much as one device have data of their own, or hide their repeats by augmentation."""
    first, alone = parts[0], _alone(trial, parts[0])
    if first.order or not alone or any(len(part.contents) != len(alone.contents) for part in parts):
        return
    if set.intersection(*(set(part.fields) for part in parts)):
        yield Finding(
            "warn",
            "samples-repeated",
            "every rank seems to stream the whole dataset, and to augment it in its own way",
            place(f"epoch {first.number}", first.site),
            f"{len(alone.contents)} samples on each rank, with one field, such as the labels, in the same order",
            f"{len(alone.contents)} over all ranks, as on one device",
            "each rank needs a part of the stream of its own",
        )
    else:
        note = "Each rank streams as many samples as one device. Repeats that it augments would not be seen."
        yield passed("the ranks' streams differ in content", note=note)


def _judge_rows(trial: Trial) -> Iterator[Finding]:
    """Judge by what reached the model, where no loader shows whole epochs."""
    steps = [[step.rows for step in trial.at(index)] for index in range(trial.in_step)]
    steps = [rows for rows in steps if all(len(set(own)) > 1 for own in rows)] or [
        [[row for step in rank.steps[: trial.in_step] for row in step.rows] for rank in trial.ranks]
    ]
    if not all(len(set(own)) > 1 for own in steps[0]):
        yield skipped("no DataLoader feeds the training, and the model's inputs do not tell samples apart")
        return
    where = place("step 1", trial.ranks[0].steps[0].sites.get("backward", ""))
    overlaps = {sum(len(set(own)) for own in rows) - len({row for own in rows for row in own}) for rows in steps}
    distinct = all(len(set(own)) == len(own) for rows in steps for own in rows)
    twins = [_twins([sorted(own) for own in rows]) for rows in steps]
    if all(twins) and (pair := twins[0]):
        message = f"ranks {pair[0]} and {pair[1]} feed the model the same samples at every step"
        yield Finding("fail", "samples-repeated", message, where, pattern="give each rank its own slice or seed")
    elif len(steps) >= _FEWEST_STEPS and len(overlaps) == 1 and distinct and (count := overlaps.pop()):
        message = f"at every step, {count} samples go to more than one rank"
        yield Finding("fail", "samples-repeated", message, where, pattern="the ranks' slices overlap")
    note = "No loader showed a whole epoch, so dropped samples would not be seen, nor repeats that each rank augments."
    yield passed(f"the ranks fed the model different samples in {trial.in_step} steps", note=note)


def judge_coverage(trial: Trial) -> Iterator[Finding]:
    if not trial.in_step:
        yield skipped("the ranks took no step together")
        return
    judged = 0
    for parts in _epochs(trial):
        if _slices_its_batches(trial, parts):
            yield from _sliced_again(trial, parts)
            continue
        field = _identities(trial, parts)
        if pair := _twins([getattr(part, field or "served") for part in parts]):
            message = f"ranks {pair[0]} and {pair[1]} are served the same samples in the same order"
            where = place(f"epoch {parts[0].number}", parts[0].site)
            yield Finding("fail", "samples-repeated", message, where, pattern=_SAME)
        elif field and (finding := _judge_epoch(trial, parts, field)):
            yield finding
        elif field:
            yield from _streamed_whole(trial, parts)
        judged += bool(field)
    if judged and any(epoch.complete for epoch in trial.alone.epochs):
        yield passed(f"the ranks' shards were compared with one device's epoch; epochs listed: {judged}")
    elif judged:
        note = "One device showed no whole epoch, so dropped samples would not be seen."
        yield passed(f"the ranks' shards were compared with each other; epochs listed: {judged}", note=note)
    else:
        yield from _judge_rows(trial)


def _looks_shuffled(order: list[int]) -> bool:
    descents = sum(later < earlier for earlier, later in pairwise(order))
    return len(order) >= _FEWEST_TO_SHUFFLE and 0.25 < descents / len(order) < 0.75


def judge_order(trial: Trial) -> Iterator[Finding]:
    epochs = [parts for parts in _epochs(trial) if all(part.order for part in parts)]
    by_key = {parts[0].key: parts for parts in epochs}
    pairs = [(by_key[key], parts) for parts in epochs if (key := (parts[0].dataset, parts[0].number - 1)) in by_key]
    for earlier, later in pairs:
        first = later[0]
        repeats = all(one.order == other.order for one, other in zip(earlier, later, strict=True))
        enough = sum(len(part.order) - 1 for part in later) >= _FEWEST_TO_SHUFFLE
        if repeats and enough and (first.shuffles or _looks_shuffled(first.order)):
            yield Finding(
                "fail" if first.shuffles or first.has_set_epoch else "warn",
                "same-order",
                f"epoch {first.number} repeats the shuffled order of the one before",
                place(f"epoch {first.number}", first.site),
                f"{some(first.order, 6)} on rank 0, both times",
                "another order",
                "call sampler.set_epoch(epoch) before each epoch" if first.has_set_epoch else "its seed never changes",
            )
    if pairs:
        yield passed(f"no shuffled order repeats in {len(pairs) + 1} epochs")
    elif epochs and not any(parts[0].shuffles or _looks_shuffled(parts[0].order) for parts in epochs):
        yield passed("the data is not shuffled")
    else:
        yield skipped("no second epoch was reached" if epochs else "no sampler was seen to feed every rank")
