"""No two ranks use the same random numbers for their samples within a step, and no rank uses its own again."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from kvproof.guest.protocol.draws import Draws, DrawUse, StepDraws
from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.guest.protocol.events import Forward
from kvproof.model.passing import Pass
from kvproof.script.judges.finding import Finding, Note, Outcome, place, some
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

FEW = 4  # numbers for each sample: a flip, a crop or a jitter
SEED_BY_RANK = "seed each rank's generators differently, as with seed + rank, once the model and the data are built"
_FEWEST_STEPS = 2  # what is drawn once is data or a weight


def are_few(line: Draws, samples: int) -> bool:
    """Say whether a line draws the settings of an augmentation, rather than noise or a mask."""
    return line.numbers <= (1 if line.normal else FEW) * samples


@dataclass(frozen=True)
class _Drawn:
    """One line's draws in one step."""

    step: int
    line: Draws
    batches: frozenset[int]  # the sizes that a batch has in that step

    @property
    def state(self) -> int:
        return self.line.states[0]

    @property
    def one_by_one(self) -> bool:
        """Whether the line draws once for each sample."""
        return not self.line.in_model and self.line.count > 1 and self.line.count in self.batches

    @property
    def is_few(self) -> bool:
        return are_few(self.line, max([self.line.count * max(1, self.line.rows), *self.batches]))

    def for_each_sample(self, rows: int) -> bool:
        fits = any(not rows % size or (rows > 1 and size == 2 * rows) for size in self.batches)
        return 0 < rows <= self.line.numbers and (fits or self.one_by_one)


_Lines = dict[tuple[str, str], list[_Drawn]]


def seeded_alike(trial: Trial) -> bool:
    """Say whether torch's global generator has one seed on all ranks, as in a great many scripts."""
    return len({event.seed for rank in trial.ranks for event in rank.of(StepDraws)[:1]}) == 1


def _lines(rank: Trace, steps: int) -> _Lines:
    lines: _Lines = defaultdict(list)
    for number, step in enumerate(rank.steps[:steps], 1):
        sizes = {call.samples for call in step.of(Forward) if call.training}
        sizes |= {batch.size for batch in step.of(LoaderBatch) if batch.size > 1}
        for line in (line for event in step.of(StepDraws) for line in event.draws):
            lines[line.site, line.place].append(_Drawn(number, line, frozenset(sizes - {0})))
    return lines


def _is_dropout(line: Draws, meetings: list[DrawUse]) -> bool:
    """A mask that is also applied to the data or to the loss chooses what is learned, and dropout's does not."""
    if line.dropout or not meetings:
        return line.dropout
    first = meetings[0]
    alike = all((use.in_model, use.learned) == (first.in_model, first.learned) for use in meetings)
    alike &= all(use.operator == first.operator or use.site == first.site for use in meetings)
    rescaled = line.rescaled and len(meetings) == 1 and first.operator != "add"
    return first.gate and not first.layer_input and (first.learned or first.in_model or rescaled) and alike


def _meetings(one: _Drawn, other: _Drawn) -> list[DrawUse]:
    """List where the same numbers were applied to different samples, or were given to a model as its input."""
    cuts = zip(one.line.cuts, other.line.cuts, strict=False)
    # A model may label the whole batch, before each rank takes its share.
    split = any(own[0] == same[0] and own[1] != same[1] for own, same in cuts)
    return [
        use
        for use, same in zip(one.line.uses, other.line.uses, strict=False)
        if (use.operator, use.operand) == (same.operator, same.operand)
        and (use.result != same.result or (use.layer_input and use.learned and not split))
        and one.for_each_sample(use.rows)
    ]


def _sharing(one: _Drawn, other: _Drawn) -> str:
    """Say what two draws from one state have in common: "noise", "dropout", or nothing that matters."""
    line = one.line
    if not line.trains:
        return "noise" if one.one_by_one and line.fractions else ""
    meetings = _meetings(one, other)
    if line.permutation and line.count == 1:  # of the batch, as for mixup
        return ""
    if meetings or line.dropout:
        return "dropout" if _is_dropout(line, meetings) else "noise"
    if line.blended != other.line.blended and not line.cut and one.for_each_sample(line.rows):
        return "dropout" if _is_dropout(line, line.uses) else "noise"
    return ""


def _varies(drawn: list[_Drawn]) -> bool:
    """A tensor that is made after one of numpy's draws need not stem from it. A constant does not."""
    return len({tuple(use.operand for use in each.line.uses[:1]) for each in drawn}) > 1 or not drawn[0].line.uses


def _is_whole_noise(drawn: _Drawn) -> bool:
    """Say whether a draw goes to the samples as it is, so that no rank takes a part of its own."""
    line = drawn.line
    uses = [use for use in line.uses if drawn.for_each_sample(use.rows)]
    whole = bool(line.rows) and uses[:1] == line.uses[:1] and not (line.cut or line.permutation or drawn.is_few)
    return whole and bool(uses) and not _is_dropout(line, uses[:1])


def has_noise(trial: Trial) -> bool:
    """Say whether the steps draw noise or masks for their samples, and not just dropout or an augmentation."""
    lines = _lines(trial.ranks[0], trial.together).values()
    return any(len(drawn) >= _FEWEST_STEPS and all(map(_is_whole_noise, drawn)) for drawn in lines)


def _overwritten(own: list[_Drawn], others: list[_Drawn]) -> list[tuple[_Drawn, _Drawn]]:
    """Pair the draws of other generators if every step then uses the same numbers, as after a broadcast."""
    pairs = [(one, other) for one, other in zip(own, others, strict=False) if one.step == other.step]
    same = all(one.line.trains and _meetings(one, other) for one, other in pairs)
    return pairs if same and len(pairs) > _FEWEST_STEPS and _varies(own) else []


def _between(ranks: tuple[int, int], own: list[_Drawn], others: list[_Drawn], *, alike: bool) -> Iterator[Outcome]:
    by_state = {each.state: each for each in others}
    pairs = [(each, by_state[each.state]) for each in own if each.state in by_state] or _overwritten(own, others)
    kinds = [_sharing(*pair) for pair in pairs]
    shared = [pair for pair, kind in zip(pairs, kinds, strict=True) if kind == "noise"]
    aligned = sum(one.line.numbers == other.line.numbers for one, other in pairs)
    who, site = f"ranks {ranks[0]} and {ranks[1]}", own[0].line.site
    if 2 * kinds.count("dropout") > len(shared):  # a short mask may look like anything
        yield Note("The ranks draw the same dropout masks, for different samples. That is common, and mostly harmless.")
    elif len(shared) >= _FEWEST_STEPS and (own[0].line.rows or _varies([one for one, _ in shared])):
        first, second = shared[0]
        lag = abs(first.step - second.step)
        yield Finding(
            "warn" if alike and first.is_few else "fail",
            "shared-draws",
            f"{who} draw the same random numbers for their samples" + (f", at a lag of {lag}" if lag else ""),
            place(f"step {first.step}", site),
            f"the same {first.line.numbers} numbers on both, in {len(shared)} of the {len(own)} steps that draw here",
            "other numbers for each sample, as on one device",
            SEED_BY_RANK if first.state == second.state else "let each rank keep its own draw: do not broadcast it",
        )
    elif aligned < _FEWEST_STEPS <= len(own) and all(map(_is_whole_noise, own)):
        seeds = {each.line.seeds[0] for each in (*own, *others)}
        if len(seeds) == 1:
            yield Finding(
                "warn",
                "shared-draws",
                f"{who} draw from one stream of random numbers, in which one of them is ahead",
                place(f"step {own[0].step}", site),
                f"one seed on both, for {own[0].line.numbers} numbers in a step",
                "a stream for each rank",
                SEED_BY_RANK,
            )


def _again(own: list[_Drawn]) -> Iterator[Finding]:
    """Data may be made anew from a fixed seed, so this takes numbers that meet other data the second time."""
    first: dict[int, _Drawn] = {}
    pairs = [(first[each.state], each) for each in own if first.setdefault(each.state, each) is not each]
    pairs = [pair for pair in pairs if _sharing(*pair) == "noise"]
    pairs = [pair for pair in pairs if any(not (use.learned or use.in_model) for use in _meetings(*pair))]
    if len(pairs) >= _FEWEST_STEPS:
        earlier, later = pairs[0]
        yield Finding(
            "warn",
            "repeated-draws",
            f"step {later.step} draws the random numbers of step {earlier.step} again, for other samples",
            place(f"step {later.step}", later.line.site),
            f"old numbers in steps {some(later.step for _, later in pairs)}",
            "new numbers in each step",
            "a generator is seeded again with the same seed: seed it once, and give an evaluation one of its own",
        )


def judge(trial: Trial) -> Iterator[Outcome]:
    ranks = [_lines(rank, trial.together) for rank in trial.ranks]
    alike, compared = seeded_alike(trial), 0
    for one, other in combinations(range(trial.devices), 2):
        for key, own in ranks[one].items():
            if key in ranks[other]:
                yield from _between((one, other), own, ranks[other][key], alike=alike)
                compared += sum(each.line.trains for each in own) if len(own) >= _FEWEST_STEPS else 0
    for own in ranks[0].values():
        yield from _again(own)
    if compared:
        yield Pass({"draws in steps": compared}, summary="the ranks' steps share no noise")
