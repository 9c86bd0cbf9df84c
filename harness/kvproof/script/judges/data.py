"""An epoch serves each sample to one rank, apart from padding.

Samples are told apart by their indices where all ranks hold one dataset, and else by their content.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvproof.guest.protocol.epochs import Epoch, Tally
from kvproof.model.passing import Pass
from kvproof.script.judges import peers, rows, tallies, workers
from kvproof.script.judges.finding import Finding, NeedsPatience, Note, Outcome, place, skipped, unjudged
from kvproof.script.trial import Trial

_SAME = "each rank needs a shard of its own, as from a DistributedSampler"
_REPEATED = "samples are served to more than one rank in an epoch"
_DROPPED = "samples that one device trains on reach no rank"
_LARGEST_UNSEEN_OVERLAP = 0.1  # of the epoch; a random draw of samples that could miss more is no evidence


@dataclass(frozen=True)
class _Shards:
    """One epoch: the ranks' parts of it, and one device's first pass over the same dataset."""

    parts: list[Epoch]
    baseline: Epoch | None

    @property
    def everyone(self) -> list[Epoch]:
        return [*self.parts, self.baseline] if self.baseline else self.parts

    @property
    def where(self) -> str:
        return place(f"epoch {self.parts[0].number}", self.parts[0].site)

    @property
    def batch(self) -> int:
        """Over all ranks."""
        return len(self.parts) * max(1, *(part.largest_batch for part in self.parts))

    @property
    def by_index(self) -> bool:
        fingerprints = {epoch.fingerprint for epoch in self.everyone}
        return len(fingerprints) == 1 and 0 not in fingerprints

    @property
    def total(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def expected(self) -> int:
        """How many samples one device trains on, not counting its own padding."""
        return self.baseline.size - tallies.repeats([self.baseline.samples]) if self.baseline else 0

    @property
    def with_replacement(self) -> bool:
        baseline = self.baseline
        if baseline is None:  # padding is less than a batch
            return all(tallies.repeats([part.samples]) >= max(1, part.largest_batch) for part in self.parts)
        if self.expected == baseline.size:
            return False
        return self.expected != baseline.declared_length or baseline.size - self.expected >= baseline.largest_batch

    def start_of(self, epoch: Epoch) -> list[int]:
        return epoch.samples.head if self.by_index else epoch.served

    @property
    def shares_groups(self) -> bool:
        """Whether each sample comes several times in a row, and the ranks deal those copies out, as GRPO's do."""
        if self.baseline is None:
            return all(rows.in_groups(self.start_of(part)) for part in self.parts)
        whole = all(epoch.complete for epoch in self.everyone)
        dealt = not whole or self.total < self.baseline.size + max(self.batch, self.baseline.size / 2)
        return dealt and rows.in_groups(self.start_of(self.baseline))


def _slices_its_batches(trial: Trial, shards: _Shards) -> bool:
    """Say whether each rank takes only its share of a batch that all of them load."""
    firsts, baseline = trial.at(0), shards.baseline
    used = sum(step.samples / max(1, step.micro) for step in firsts)
    rows_per_sample = 1.0  # not so where a batch is split into micro-batches, or joined with a second view of itself
    if baseline and baseline.largest_batch and (own := trial.baseline.steps[:1]) and own[0].samples:
        rows_per_sample = own[0].samples / max(1, own[0].micro) / baseline.largest_batch
    whole = math.isclose(used, rows_per_sample * shards.parts[0].largest_batch)
    return (
        whole
        and len(firsts) > 1
        and trial.split.layout.pipeline == 1
        and rows.twins([step.rows for step in firsts]) is None
    )


def _sliced_again(shards: _Shards) -> Iterator[Finding]:
    """The ranks slice their batches, which is right only if each of them loads one device's whole epoch."""
    parts, size = shards.parts, shards.baseline.samples.count if shards.baseline else 0
    loaded, devices = max(part.samples.count for part in parts), len(parts)
    if not all(epoch.complete for epoch in shards.everyone):
        return
    if 0 < loaded * devices < size + devices and loaded < size:
        actual, wanted = f"about {loaded} of {size} samples reach the model", "each once, but for a last short batch"
        pattern = "the data is sharded twice: each rank loads a shard, and then takes a slice of each batch"
        yield Finding("fail", "samples-dropped", _DROPPED, shards.where, actual, wanted, pattern)
    elif shards.by_index and loaded == size == shards.expected and len({part.samples.sequence for part in parts}) > 1:
        pattern = "each rank takes a slice of batches that it shuffles in its own way: shuffle with one seed"
        yield Finding("fail", "samples-repeated", _REPEATED, shards.where, pattern=pattern)


def _miscount(shards: _Shards, repeated: int, level: int = 0) -> Finding | None:
    """Judge an epoch by its length and by the repeats that were seen, which are one in 2**level of all."""
    devices, batch, total = len(shards.parts), shards.batch, shards.total
    distinct = total - repeated
    size = max(distinct, shards.expected)
    dropped = size - distinct
    actual = f"{total} samples served: {repeated} repeats, and {dropped} of {size} never served"
    if level:
        actual = f"{total} samples served, of {shards.expected}: about {repeated << level} repeats"
    padded = not dropped and total <= -(-size // batch) * batch and repeated < size
    mostly_dropped = dropped >= max(batch, 4 * repeated << level)  # short shards are padded too
    # The first pass of an endless sampler may run a batch into its second.
    if repeated >= (batch if shards.parts[0].endless else devices) and not (padded or mostly_dropped):
        pattern = f"every rank goes through the whole dataset: {_SAME}"
        if any(part.size < (shards.expected or size) - batch for part in shards.parts) or dropped >= devices:
            pattern = "the shards overlap: all ranks must shuffle and split with one seed, then take different parts"
        found = Finding(
            "fail", "samples-repeated", _REPEATED, shards.where, actual, "each once, but for padding", pattern
        )
        # Endless samplers that are seeded by rank still serve all samples equally often.
        return replace(found, verdict="warn") if shards.parts[0].endless else found
    if dropped >= batch or (dropped >= devices and dropped >= distinct):
        twice = abs(distinct * devices - size) <= batch * devices
        pattern = "the data is sharded twice" if twice else "the shards do not cover the data"
        wanted = "each once, but for a last short batch"
        return Finding("fail", "samples-dropped", _DROPPED, shards.where, actual, wanted, pattern)
    return None


def _compared(shards: _Shards, level: int) -> Iterator[Outcome]:
    against = "one device's epoch" if shards.baseline else "each other"
    yield Pass(
        {"epochs": 1, "samples": shards.total >> level}, summary=f"the ranks' shards were compared with {against}"
    )
    if level:
        yield Note(f"An epoch has too many samples to keep, so one in {1 << level} was compared, on all ranks alike.")
    if not shards.baseline:
        yield Note("One device showed no whole epoch, so dropped samples would not be seen.")


def _by_indices(shards: _Shards) -> Iterator[Outcome]:
    listed = [part.samples for part in shards.parts]
    level = tallies.coarsest(*listed)
    if found := _miscount(shards, tallies.repeats(listed), level):
        yield found
    yield from _compared(shards, level)


def _by_contents(shards: _Shards) -> Iterator[Outcome]:
    read, baseline = [part.contents for part in shards.parts], shards.baseline.contents if shards.baseline else Tally()
    level = tallies.coarsest(*read, baseline)
    served = {key for tally in read for key in tallies.kept(tally, level)}
    if len(served) < 2:
        yield from _by_counts(shards, "all samples look alike")
        return
    if shards.baseline is None and sum(tallies.repeats([tally]) for tally in read) >= shards.batch:
        yield _overlap_in_part(shards)[0] or skipped("equal samples are common within each rank's shard")
        return
    if tallies.repeats([baseline]) and not served <= baseline.kept.keys():
        reason = "each rank has data of its own, in which equal samples are as common as in one device's"
        yield _overlap_in_part(shards)[0] or _miscount(shards, 0) or skipped(reason)
        return
    if found := _miscount(shards, tallies.repeats(read, in_the_data=baseline), level):
        yield found
    elif shards.parts[0].streams and all(tally.count == baseline.count for tally in read):
        yield _streamed_whole(shards)
    yield from _compared(shards, level)


def _streamed_whole(shards: _Shards) -> Outcome:
    """Ranks that each stream as much as one device have data of their own, or hide their repeats by augmentation."""
    if not set.intersection(*(set(part.fields) for part in shards.parts)):
        return Note("Each rank streams as many samples as one device. Repeats that it augments would not be seen.")
    return Finding(
        "warn",
        "samples-repeated",
        "every rank seems to stream the whole dataset, and to augment it in its own way",
        shards.where,
        f"{shards.expected} samples on each rank, with one field, such as the labels, in the same order",
        f"{shards.expected} over all ranks, as on one device",
        "each rank needs a part of the stream of its own",
    )


def _by_counts(shards: _Shards, reason: str) -> Iterator[Outcome]:
    """Where the samples cannot be told apart, their number still shows a shard that is lost or served twice."""
    if found := _miscount(shards, 0):
        yield found
    elif shards.baseline is None:
        yield skipped(f"one device showed no epoch whose length the ranks' could be compared with, and {reason}")
    elif shards.total < shards.expected + shards.batch:
        summary = "the ranks' shards add up to as many samples as one device's epoch"
        yield Pass({"epoch lengths": len(shards.everyone)}, summary=summary)
        yield Note(f"The shards were compared by their lengths only, since {reason}.")
    else:
        counts = f"the ranks serve {shards.total} samples where one device serves {shards.expected}"
        yield unjudged("samples", f"{counts}, and repeats cannot be told from data of their own, since {reason}")


def _overlap_in_part(shards: _Shards) -> tuple[Finding | None, float]:
    """Look for repeats among the samples that were read. Return too how many equal pairs would have been let pass."""
    read = [part.contents for part in shards.parts]
    pairs, explained = tallies.shared_pairs(read, shards.baseline.contents if shards.baseline else read[0])
    explained += shards.batch  # padding
    if pairs <= explained:
        return None, explained
    actual = f"{pairs} pairs of equal samples on two ranks, among {sum(tally.count for tally in read)} that were read"
    return Finding("fail", "samples-repeated", _REPEATED, shards.where, actual, "each once", _SAME), explained


def _by_a_draw(shards: _Shards) -> Iterator[Outcome]:
    """Each process read a random part of its epoch, so a repeat is seen if both of its copies were drawn."""
    found, explained = _overlap_in_part(shards)
    if found := found or _miscount(shards, 0):
        yield found
        return
    read = sum(part.contents.count for part in shards.parts)
    level = tallies.coarsest(*(epoch.contents for epoch in shards.everyone))
    chance = min(part.contents.count / max(1, part.size) for part in shards.parts) ** 2 / (1 << level)
    unseen = 2 * explained / chance / shards.total if chance else math.inf  # twice, to be sure of seeing it
    own_data = all(part.size >= shards.expected for part in shards.parts)
    if unseen > _LARGEST_UNSEEN_OVERLAP or not (own_data or shards.total < shards.expected + shards.batch):
        problem = f"the ranks hold different datasets, and only {read} of their {shards.total} samples could be read"
        yield unjudged("samples", f"{problem}. Raise --deadline, or check with less data")
        return
    summary = f"the ranks' shards were compared by their lengths, and by a random {read} of {shards.total} samples"
    yield Pass({"samples": read >> level}, summary=summary)
    yield Note(f"Shards that overlap in less than {unseen:.2%} of an epoch would not be seen.")


def _unfinished_stream(trial: Trial, shards: _Shards) -> Iterator[Outcome]:
    if found := _overlap_in_part(shards)[0]:
        yield found
        return
    read = min(part.contents.count for part in shards.parts)
    ends = any(epoch.complete for epoch in shards.everyone)
    declared = all(epoch.declared_length > epoch.contents.count for epoch in shards.everyone)
    if (ends or declared) and not trial.patient:
        raise NeedsPatience
    baseline = shards.baseline
    surplus = sum(part.declared_length for part in shards.parts) - baseline.declared_length if baseline else 0
    if ends or (declared and abs(surplus) >= shards.batch):
        problem = f"the stream at {shards.parts[0].site} is too long to read to its end ({read} samples were read)"
        yield unjudged("samples", f"{problem}. Raise --deadline, or check with less data")
    else:
        problem = "the stream showed no end, so there is no epoch to compare"
        yield skipped(f"{problem}; the ranks' first {read} samples overlap no more than chance explains")


def _by_reading(trial: Trial, shards: _Shards) -> Iterator[Outcome]:
    first = shards.parts[0]
    if all(epoch.complete and epoch.contents.count == epoch.size for epoch in shards.everyone):
        yield from _by_contents(shards)
    elif first.number > 1 or first.endless:
        return
    elif first.streams:
        yield from _unfinished_stream(trial, shards)
    elif unread := next((epoch.unread for epoch in shards.everyone if epoch.unread), ""):
        yield unjudged("samples", f"a sample of the dataset at {first.site} could not be read ({unread})")
    elif first.unreadable:
        yield from _by_counts(shards, f"the ranks' datasets cannot be read outside their loaders ({first.unreadable})")
    elif not all(epoch.readable for epoch in shards.everyone):
        yield from _by_counts(shards, "the ranks hold different datasets whose samples differ at each reading")
    elif trial.patient:
        yield from _by_a_draw(shards)
    else:
        raise NeedsPatience


def _judge_epoch(trial: Trial, shards: _Shards) -> Iterator[Outcome]:
    """Yield nothing where the loader cannot show which samples the ranks have."""
    first, everyone = shards.parts[0], shards.everyone
    yield from (finding for part in shards.parts for finding in workers.judge(part))
    if _slices_its_batches(trial, shards):
        yield from _sliced_again(shards)
    elif shards.shares_groups:
        yield skipped(rows.GROUPS)
        return
    elif pair := rows.twins([shards.start_of(part) for part in shards.parts]):
        message = f"ranks {pair[0]} and {pair[1]} are served the same samples in the same order"
        yield Finding("fail", "samples-repeated", message, shards.where, pattern=_SAME)
        return
    if problem := next((epoch.problem for epoch in everyone if epoch.problem), ""):
        yield unjudged("samples", f"the epoch at {first.site} could not be listed ({problem})")
    elif not first.streams and not all(epoch.complete or epoch.endless for epoch in everyone):
        problem = f"the sampler at {first.site} did not end in time ({first.order.count} indices were listed)"
        yield unjudged("samples", f"{problem}. Raise --deadline")
    elif _slices_its_batches(trial, shards) or len({epoch.endless for epoch in everyone}) > 1:
        return
    elif shards.with_replacement:
        yield skipped("samples are drawn with replacement, so repeats and gaps are expected; the ranks' draws differ")
        yield from rows.lagged(trial)
    elif 0 < sum(bool(epoch.unreadable) for epoch in everyone) < len(everyone):
        problem = next(epoch.unreadable for epoch in everyone if epoch.unreadable)
        yield unjudged("samples", f"the dataset at {first.site} could not be read in some processes ({problem})")
    elif shards.by_index:
        yield from _by_indices(shards)
    elif first.streams or all(epoch.fingerprint for epoch in everyone):
        yield from _by_reading(trial, shards)


def judge_coverage(trial: Trial) -> Iterator[Outcome]:
    """Raises `NeedsPatience` where too few samples were read to tell."""
    if not trial.in_step:
        yield skipped("the ranks took no step together")
        return
    yield from (shared := list(peers.judge_batches(trial)))
    if any(isinstance(each, Finding) for each in shared):
        return
    trial, outcomes = trial.readers(), list[Outcome]()
    for parts in trial.epochs:
        baseline = next((own for own in trial.baseline.epochs if own.dataset == parts[0].dataset), None)
        outcomes += _judge_epoch(trial, _Shards(parts, baseline))
    if not outcomes and trial.devices == 1:
        yield skipped("all ranks work on one batch, and no loader shows an epoch of those")
    else:
        yield from outcomes or rows.judge(trial)
