"""No two ranks, workers or epochs of a loader make the same random draws for their samples."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from kvproof.guest.protocol.draws import BatchDraws, Draws
from kvproof.guest.protocol.epochs import LoaderUse
from kvproof.model.passing import Pass
from kvproof.script.judges.draws import FEW, SEED_BY_RANK, are_few, seeded_alike
from kvproof.script.judges.finding import Finding, Note, Outcome, place
from kvproof.script.trial import Trial

_FEWEST_DRAWS = 2
_SMALLEST_SHARE = 1 / 4  # of a reader's draws; samples that take unequal numbers of draws part two readers
_SEED_WORKERS = "seed each worker's generators from get_worker_info().seed, which differs by worker and by epoch"


@dataclass(eq=False)
class _Reader:
    """What one line drew in one process, in one epoch."""

    rank: int
    worker: int
    epoch: int
    batches: list[tuple[BatchDraws, Draws]] = field(default_factory=list)

    @property
    def states(self) -> list[int]:
        return [state for _, line in self.batches for state in line.states]

    @property
    def seeds(self) -> set[int]:
        return {seed for _, line in self.batches for seed in line.seeds}

    @property
    def samples(self) -> set[int]:
        return {sample for batch, _ in self.batches for sample in batch.samples}

    @property
    def name(self) -> str:
        return f"rank {self.rank}" if self.worker < 0 else f"worker {self.worker} of rank {self.rank}"

    @property
    def is_keyed(self) -> bool:
        """Whether the generator is seeded anew for samples, which makes its numbers a part of the data."""
        return len(self.seeds) > 1 or len(set(self.states)) < len(self.states)


def _for_each_sample(batch: BatchDraws, line: Draws) -> bool:
    size = len(batch.samples)
    if line.permutation and (batch.streams or line.for_batch) and line.count < max(2, size):
        return False
    if line.for_batch:  # one coin for the batch is no sample's
        return line.numbers >= max(size, FEW + 1) and not (batch.streams and size == 1)
    if batch.streams:  # it may draw for the samples that it leaves to others, or an index to shuffle with
        return line.count == size > 1 and (line.fractions or line.numbers > line.count)
    return True


def _readers(trial: Trial) -> Iterator[list[_Reader]]:
    """Yield the readers of each line that draws in a training loader."""
    lines: dict[object, dict[tuple[int, int, int], _Reader]] = defaultdict(dict)
    for number, rank in enumerate(trial.ranks):
        training = {(use.site, use.loader, use.epoch) for use in rank.of(LoaderUse) if use.training}
        for batch in rank.of(BatchDraws):
            for line in batch.draws if (batch.site, batch.loader, batch.epoch) in training else ():
                readers = lines[batch.site, line.site, line.place]
                key = (number, batch.worker, batch.epoch + batch.loader)  # a dataset may be built anew for each epoch
                readers.setdefault(key, _Reader(*key)).batches.append((batch, line))
    for readers in lines.values():
        yield list(readers.values())


def _never_told(readers: list[_Reader]) -> Iterator[Finding]:
    """Find persistent workers that go on with the first epoch's seed, though the script has set another."""
    first = [reader for reader in readers if reader.epoch == readers[0].epoch]
    states = {state for reader in first for state in reader.states}
    for reader in readers:
        batch, line = reader.batches[0]
        if batch.streams:
            again = any(each.batches[0][0].samples == batch.samples for each in first)
        else:
            again = 2 * len(reader.samples & set().union(*(each.samples for each in first))) >= len(reader.samples)
        if batch.stale and reader not in first and again and (old := len(states & set(reader.states))):
            yield Finding(
                "fail",
                "repeated-draws",
                f"epoch {reader.epoch} makes the random draws of the first again, in {reader.name}",
                place(f"epoch {reader.epoch}", line.site),
                f"{old} of {len(set(reader.states))} draws are the same",
                "new draws in each epoch",
                "persistent workers keep their copy of the dataset, and never see the epoch that is set on it: "
                "keep that in shared memory, or turn persistent_workers off",
            )
            return


def _one_for_all(readers: list[_Reader]) -> Iterator[Finding]:
    reader = readers[0]
    line = reader.batches[0][1]
    if len(reader.samples) > FEW and len(reader.states) > FEW and all(len(set(each.states)) == 1 for each in readers):
        yield Finding(
            "warn",
            "repeated-draws",
            "every sample gets the same random draw",
            place(f"epoch {reader.epoch}", line.site),
            f"one draw, {len(reader.states)} times in {reader.name}",
            "other draws for each sample",
            "a generator is seeded anew for each sample, with one seed: seed it once, or by the sample and the epoch",
        )


def _compare(one: _Reader, other: _Reader, *, alike: bool) -> Iterator[Outcome]:
    shared, drawn = len(set(one.states) & set(other.states)), min(len(one.states), len(other.states))
    batch, line = one.batches[0]
    same_samples = 2 * len(one.samples & other.samples) > min(len(one.samples), len(other.samples))
    if shared < max(_FEWEST_DRAWS, _SMALLEST_SHARE * drawn):
        if one.rank != other.rank and one.seeds == other.seeds:
            yield Note(f"The ranks' loaders are seeded alike, though few of their draws at {line.site} were the same.")
        return
    where, seen = place(f"epoch {other.epoch}", line.site), f"{shared} of {drawn} draws are the same"
    if one.epoch != other.epoch:
        if one.rank == other.rank and not (batch.streams and same_samples):  # a stream may make its data from a seed
            message = f"epoch {other.epoch} makes the random draws of epoch {one.epoch} again, in {other.name}"
            pattern = _SEED_WORKERS if one.worker >= 0 else "a generator gets the same seed in each epoch: seed it once"
            yield Finding("fail", "repeated-draws", message, where, seen, "new draws in each epoch", pattern)
        return
    message = f"{one.name} and {other.name} make the same random draws for their samples"
    due = "other draws for each sample"
    if one.rank == other.rank:
        pattern = f"each worker has a copy of one generator, or gets the same seed: {_SEED_WORKERS}"
        yield Finding("fail", "shared-draws", message, where, seen, due, pattern)
    elif not same_samples:  # as where all ranks load one batch, and each takes a slice
        usual = alike and (line.by_library or are_few(line, max(line.count, len(batch.samples))))
        pattern = SEED_BY_RANK + ("" if one.worker < 0 else ", and let the rank go into each worker's seed")
        yield Finding("warn" if usual else "fail", "shared-draws", message, where, seen, due, pattern)


def judge(trial: Trial) -> Iterator[Outcome]:
    alike = seeded_alike(trial)
    for readers in _readers(trial):
        yield from _never_told(readers)
        fits = [_for_each_sample(*each) for reader in readers for each in reader.batches]
        if 2 * sum(fits) <= len(fits):
            continue
        if any(reader.is_keyed for reader in readers):
            yield from _one_for_all(readers)
            continue
        holders: dict[int, set[int]] = defaultdict(set)  # by state or seed
        for position, reader in enumerate(readers):
            for value in (*reader.states, *reader.seeds):
                holders[value].add(position)
        groups = {tuple(sorted(group)) for group in holders.values()}
        for one, other in sorted({pair for group in groups for pair in combinations(group, 2)}):
            yield from _compare(readers[one], readers[other], alike=alike)
        if len(readers) > 1:
            count = sum(len(reader.states) for reader in readers)
            yield Pass({"draws in loaders": count}, summary="no rank, worker or epoch repeats a loader's draws")
