"""The runs of one script that are judged against each other."""

from msgspec import Struct, field
from msgspec.structs import replace

from kvproof.guest.cuda import CPU
from kvproof.guest.protocol.epochs import Epoch
from kvproof.guest.protocol.script import Change
from kvproof.guest.protocol.shards import Holdings, Split
from kvproof.script.recording import Step, Trace


class ShortRun(Struct, kw_only=True):
    """The script with no replay, for a bounded time, to see how it goes on."""

    epoch_batches: list[int]  # by rank: after how many each epoch is ended, or 0 for all
    steps: int  # at most
    ranks: list[Trace]


class Trial(Struct, kw_only=True):
    """The script on N devices, with the one-device runs that it is compared with."""

    steps: int  # as asked for; a rank may make a few more, to show its second epoch
    baseline: Trace  # untouched
    ranks: list[Trace]
    joined_replay: Trace = field(default_factory=Trace)  # fed all the ranks' samples
    perturbed_replay: Trace = field(default_factory=Trace)  # the same, with each weight moved by one rounding error
    rank_replays: list[Trace] = []  # each fed one rank's samples; only made when a judge asks
    mirrored: bool = False  # the script refuses one device, so each replay is rank 0 of N that are all fed alike
    cut_baseline: Trace | None = None  # one device with its first epoch ended early; only made if the ranks crash there
    short_runs: list[ShortRun] = []  # only made when a judge asks
    reruns: dict[str, "Trial"] = {}  # by check: the script run again with more, where its judge asked for that
    scaler_probe: list[Trace] = []  # the ranks with a lower loss scale, then an overflow; only made when a judge asks
    nudged: list[list[Trace]] = []  # the ranks with their weights moved one way, and the other; likewise
    declared_epochs: int = 0  # --epochs
    patient: bool = False  # the samples were read at length; only done when a judge asks
    lives: dict[str, list[Trace]] = {}  # the ranks of each long run, by its name; only made when a judge asks
    no_lives: str = "the event log holds no long run"  # why there can be none, if so
    resume_with: list[str] = []  # the arguments that a restart gets
    split: Split = field(
        default_factory=Split
    )  # if the model is split, the ranks' logs are of the wholes that it makes
    holdings: list[Holdings] = []  # by rank, under its own names, from the run that showed the split
    not_understood: str = ""  # why no split was found, although the ranks are no replicas
    everyone: list[Trace] = []  # all ranks, where `ranks` are only some

    def among(self, ranks: list[int]) -> "Trial":
        """Return the trial as if it had only these ranks, for a judge that compares those with each other."""
        return replace(self, ranks=[self.ranks[rank] for rank in ranks], everyone=self.ranks)

    def with_ranks(self, ranks: list[Trace]) -> "Trial":
        return replace(self, ranks=ranks)

    def with_a_loss(self) -> "Trial":
        """Return it with the ranks of the last stage."""
        layout = self.split.layout
        return self.among([at for at in range(self.devices) if layout.index(at, "pipeline") == layout.pipeline - 1])

    def readers(self, *, last: bool = False) -> "Trial":
        """Return it with one rank for each batch that is read at a time: of the first stage, or of the last."""
        if len(self.split.peers(0)) == 1:
            return self
        return self.among([self.split.layout.group(rank, "pipeline")[-last] for rank in self.split.readers])

    @property
    def simulates_cards(self) -> bool:
        return any("cuda" in change.what for change in self.ranks[0].of(Change))

    @property
    def epochs(self) -> list[list[Epoch]]:
        """The epochs that every rank reported, each as the ranks' parts."""
        by_rank = [{epoch.key: epoch for epoch in rank.epochs} for rank in self.ranks]
        return [[own[key] for own in by_rank] for key in by_rank[0] if all(key in own for own in by_rank)]

    @property
    def is_replayed(self) -> bool:
        return self.mirrored or bool(self.baseline.steps)

    @property
    def devices(self) -> int:
        return len(self.ranks)

    @property
    def cards(self) -> set[str]:
        return {card for rank in self.ranks for card in rank.cards}

    @property
    def places(self) -> tuple[str, ...]:
        """Where the ranks reported their tensors to be, if any used a card."""
        return tuple(sorted({place for rank in self.ranks for place in rank.cards or [CPU]})) if self.cards else ()

    @property
    def together(self) -> int:
        """How many steps all ranks took together. After a Join with uneven inputs, their numbers part."""
        joins = [tuple(event.step for event in rank.happened("join-end")) for rank in self.ranks]
        counts = [len(rank.steps) for rank in self.ranks]
        for turn in range(max(map(len, joins))):
            ends = [own[turn] if turn < len(own) else count for own, count in zip(joins, counts, strict=True)]
            if len(set(ends)) > 1:
                return min(ends)
        return min(counts)

    @property
    def in_step(self) -> int:
        """How many of those were asked for. The rest follow an epoch that was ended early, and are not replayed."""
        return min(self.together, self.steps)

    @property
    def first_uneven_step(self) -> int | None:
        """The first step to which the ranks came after unequal numbers of backward passes."""
        layout = self.split.layout
        stages = [0 if self.everyone else layout.index(rank, "pipeline") for rank in range(self.devices)]
        counts = (set(zip(stages, (step.micro for step in self.at(at)), strict=True)) for at in range(self.together))
        return next((at for at, each in enumerate(counts) if len(each) > len(set(stages))), None)

    def at(self, index: int) -> list[Step]:
        return [rank.steps[index] for rank in self.ranks]
