"""What is saved holds the whole model, and no two ranks use one file at the same time."""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from operator import attrgetter

from kvproof.guest.protocol.events import Collective, Save, Update
from kvproof.guest.protocol.life import FileUse
from kvproof.model.passing import Pass
from kvproof.script.judges import evaluation, lives
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, some
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_MOST_USES = 64  # of one file, that are compared with each other


@dataclass(frozen=True)
class _Use:
    rank: int
    steps: int  # that had been taken
    collectives: int  # since the last of them: two uses with as many have nothing to put them in order
    event: FileUse
    is_checkpoint: bool

    @property
    def where(self) -> str:
        moment = f"after step {self.steps}" if self.steps else "before the first step"
        return place(moment, os.path.basename(self.event.path), self.event.site)


def _uses(number: int, rank: Trace) -> Iterator[_Use]:
    steps = collectives = 0
    saving: Save | None = None
    previous: object = None
    for event, following in zip(rank.log, [*rank.log[1:], None], strict=True):
        match event:
            case Update():
                steps, collectives, saving = steps + 1, 0, None
            case Collective():
                collectives += 1
            case Save():
                saving = event
            case FileUse() if event != previous:
                # A save that names no file is handed one that has just been opened, or fills a buffer for one.
                by_save = [each for each in (saving, following) if isinstance(each, Save) and each.elements]
                named = any(save.path == event.path or (not save.path and save.site) for save in by_save)
                yield _Use(number, steps, collectives, event, named)
        previous = event


def _clash(one: _Use, other: _Use, saved_at: Container[int], *, is_new: bool) -> Finding | None:
    """`saved_at` has the numbers of steps after which a checkpoint is saved."""
    is_checkpoint = one.is_checkpoint or other.is_checkpoint
    reader, writer = sorted((one, other), key=lambda use: use.event.how != "read")
    if one.rank == other.rank or (one.steps, one.collectives) != (other.steps, other.collectives):
        return None
    if reader.event.how == "read" and writer.event.how in ("write", "rename") and writer.steps:
        return Finding(
            "warn" if writer.event.how == "rename" and is_new else "fail",  # the reader may have waited for the name
            "read-during-write",
            f"rank {reader.rank} reads a file that rank {writer.rank} may still be writing",
            reader.where,
            f"no collective between the write at {writer.event.site} and the read",
            "a barrier after the write",
            "without one, the reader gets the last version, a part of this one, or no file",
        )
    if {one.event.how, other.event.how} == {"write"} and (is_checkpoint or one.steps in saved_at):
        return Finding(
            "fail" if is_checkpoint else "warn",
            "shared-write",
            f"ranks {one.rank} and {other.rank} write one file at the same time, which can leave it corrupt",
            one.where,
            "a write by each, with no collective between them",
            "one writer",
            "save on rank 0 only, or give each rank a file of its own",
        )
    return None


def _files(ranks: Sequence[Trace]) -> Iterator[Outcome]:
    by_moment: dict[tuple[str, int], list[_Use]] = {}
    for use in (use for number, rank in enumerate(ranks) for use in _uses(number, rank)):
        by_moment.setdefault((use.event.path, use.steps), []).append(use)
    shared: dict[str, None] = {}
    saved_at = lives.saves(ranks)
    written: set[str] = set()
    for (path, _), uses in sorted(by_moment.items()):
        clashes = [
            found
            for pair in combinations(uses[:_MOST_USES], 2)
            if (found := _clash(*pair, saved_at, is_new=path not in written))
        ]
        yield from clashes
        written |= {path for use in uses if use.event.how != "read"}
        if not clashes and len({use.rank for use in uses if use.event.how == "write"}) > 1:
            shared[os.path.basename(path)] = None
    if shared:
        yield Note(f"Several ranks write {some(shared)}, so only the last one's version is kept.")
    yield Pass({"files": len(written)}, summary="no two ranks use a checkpoint's file at once")


def _total(saves: list[Save], size: Callable[[Save], int]) -> int:
    """A file holds only what its last writer saved."""
    return sum({(save.site, save.path or id(save)): size(save) for save in saves}.values())


def _contents(on_ranks: dict[int, list[Save]], on_one: dict[int, list[Save]]) -> Iterator[Outcome]:
    """Compare what the ranks save at some lines, at the most, with what one device first saves there."""
    firsts: dict[str, int] = {}
    for saves in on_one.values():
        for site in {save.site for save in saves}:
            firsts.setdefault(site, _total([save for save in saves if save.site == site], attrgetter("like_weights")))
    fullest: dict[frozenset[str], tuple[int, int]] = {}
    for steps, saves in on_ranks.items():
        sites = frozenset(save.site for save in saves)
        fullest[sites] = max(fullest.get(sites, (0, 0)), (_total(saves, attrgetter("elements")), steps))
    for sites, (saved, steps) in fullest.items():
        hollow = max(on_ranks[steps], key=attrgetter("placeholders"))
        if saved < hollow.placeholders:
            yield Finding(
                "fail",
                "partial-checkpoint",
                "the checkpoint holds empty tensors in the place of sharded weights",
                place(f"after step {steps}", hollow.site),
                f"{saved} numbers, from all the ranks that save",
                f"{hollow.placeholders} or more",
                "under ZeRO 3, call save_checkpoint or save_16bit_model on every rank, or gather the weights first",
            )
        elif not (due := sum(firsts.get(site, 0) for site in sites)):
            yield Note(f"One device saved no weights at {some(sorted(sites))}, so one rank's shard would pass there.")
        elif saved >= due:
            yield Pass({"saves": 1}, summary="the ranks save as many numbers as one device")
        else:
            yield Finding(
                "fail",
                "partial-checkpoint",
                "the checkpoint holds only a part of the weights or of the optimizer's state",
                place(f"after step {steps}", max(on_ranks[steps], key=attrgetter("elements")).site),
                f"{saved} numbers, from all the ranks that save",
                f"{due} or more, as one device saves there",
                "gather the shards on every rank before rank 0 saves, or have each rank save its own",
            )


@lives.of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    run, ranks = lives.reaching(trial, lives.saves)
    outcomes = list(_files(ranks))
    if not (saves := lives.saves(ranks)):
        yield from (each for each in outcomes if isinstance(each, Finding))
        yield lives.not_reached(ranks, "save a checkpoint", "a shorter interval between saves")
        return
    one = lives.ranks_of(trial, evaluation.on_one_device(run, ranks)) if trial.baseline.steps else []
    contents = list(_contents(saves, lives.saves(one)))
    if all(isinstance(each, Note) for each in contents):
        yield from (each for each in outcomes if isinstance(each, Finding))
        yield skipped("one device saved no weights at the same lines, so only the use of the files was judged")
    else:
        yield from (*outcomes, *contents)
