"""The same weights give the same metrics on N devices as on one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from kvproof.guest.protocol.life import Evaluation, EvaluationBegins, Figure
from kvproof.model.passing import Pass
from kvproof.script.judges import lives, metrics
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, some
from kvproof.script.judges.lives import LifeRun
from kvproof.script.judges.metrics import Metric
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_ROUNDING = 1e-5  # of sums of float32 in another order
_NARROW_ROUNDING = 2.0**-7
_SMALL = 1e-3  # a metric that is off by less gets a warning


def has_evaluated(ranks: Sequence[Trace]) -> bool:
    return any(steps for steps, _ in lives.moments(ranks[0], Evaluation))


def not_reached(ranks: Sequence[Trace]) -> Finding:
    if ranks[0].of(EvaluationBegins):
        return lives.not_reached(ranks, "finish an evaluation", "a smaller validation set")
    return lives.not_reached(ranks, "evaluate", "a shorter interval between evaluations")


def _wanted(ranks: Sequence[Trace]) -> list[tuple[int, Evaluation]]:
    """Return the evaluations that are compared, each with the number of steps before it."""
    found = list(lives.moments(ranks[0], Evaluation))
    first = next((steps for steps, _ in found if steps), 0)
    return [(steps, event) for steps, event in found if steps <= max(first, lives.EARLY_STEPS)]


def _by_name(trace: Trace) -> dict[str, Evaluation]:
    return {event.name: event for event in trace.of(Evaluation)}


def on_one_device(run: LifeRun, ranks: Sequence[Trace], weights: str = "take") -> LifeRun:
    """Return the run in which one device evaluates with the ranks' weights, and which comes to their saves."""
    wanted, saves = {event.name for _, event in _wanted(ranks)}, lives.saves(ranks) if weights == "take" else {}
    last = max(lives.EARLY_STEPS, min(saves, default=0))
    sites = {save.site for steps, each in saves.items() if steps <= last for save in each}

    def until(traces: Sequence[Trace]) -> bool:
        done = (each for steps, each in lives.saves(traces).items() if steps < len(traces[0].steps))
        return sites <= {save.site for each in done for save in each} and wanted <= _by_name(traces[0]).keys()

    life = replace(run.life, weights=weights, folder=run.name)
    name, share = f"{run.name}, one device, {weights}", run.share * run.devices
    return replace(run, name=name, purpose="evaluating on one device", devices=1, life=life, share=share, until=until)


@dataclass(frozen=True)
class _Round:
    """One evaluation: on each rank that took part, rank 0 first, and on one device."""

    steps: int
    parts: list[Evaluation]
    one: Evaluation
    devices: int

    def _samples(self, event: Evaluation) -> list[int]:
        return event.samples if self.one.samples and self.parts[0].samples else event.rows

    @property
    def served(self) -> Counter[int]:
        return Counter(sample for part in self.parts for sample in self._samples(part))

    @property
    def due(self) -> Counter[int]:
        return Counter(self._samples(self.one))

    @property
    def is_whole_on_rank_0(self) -> bool:
        return self.parts[0].rows == self.one.rows

    @property
    def rounding(self) -> float:
        return _NARROW_ROUNDING if self.one.narrow else _ROUNDING

    @property
    def output_gap(self) -> float:
        """How far the model's outputs for the same inputs are apart, on the rank where that is farthest."""
        due = dict(zip(self.one.rows, self.one.outputs, strict=True))
        pairs = (zip(part.rows, part.outputs, strict=True) for part in self.parts)
        gaps = ([metrics.relative_gap(size, due[row]) for row, size in own if row in due] for own in pairs)
        return max((median(own) for own in gaps if own), default=0.0)

    @property
    def why_unlike(self) -> str:
        """Say why the metrics may rightly differ."""
        everyone = [*self.parts, self.one]
        inputs = {row for part in self.parts for row in part.rows}
        other_inputs = len({tuple(each.widths) for each in everyone}) == len(self.one.widths) == 1 and (
            2 * len(inputs & set(self.one.rows)) < len(inputs)
        )
        if any(each.cut for each in everyone):
            return "it is too long, and was ended early. Raise --reach, or pass the script a smaller validation set"
        if self.one.lacking:
            return f"one device could not be given the ranks' {some(self.one.lacking, 2)}"
        if not self.due or 20 * len(self.served.keys() - self.due.keys()) > len(self.served) or other_inputs:
            return "one device evaluates on other inputs than the ranks, as when they are drawn at random"
        if any(each.drew for each in everyone):
            return "it draws random numbers"
        if self.output_gap > 10 * self.rounding:
            return "the model gives one device other outputs for the same inputs, as when it is left in training mode"
        return ""


def _rounds(ranks: Sequence[Trace], one: Trace) -> list[_Round]:
    on_others = [moment for rank in ranks[1:] for moment in lives.moments(rank, Evaluation)]
    return [
        _Round(steps, [first, *(event for at, event in on_others if at == steps)], alone, len(ranks))
        for steps, first in _wanted(ranks)
        if (alone := _by_name(one).get(first.name))
    ]


def _probes_a_training_batch(rank: Trace, turn: _Round) -> bool:
    nearby = {row for step in rank.steps[max(0, turn.steps - 1) : turn.steps + 1] for row in step.rows}
    return bool(turn.parts[0].rows) and nearby.issuperset(turn.parts[0].rows)


def _moved_by(one: Trace, other: Trace) -> set[metrics.Slot]:
    """Return the figures that differ between two runs, in the evaluations up to which they had trained alike."""
    found: set[metrics.Slot] = set()
    for steps, first in lives.moments(one, Evaluation):
        second = _by_name(other).get(first.name)
        if second and list(map(lives.losses, one.steps[:steps])) == list(map(lives.losses, other.steps[:steps])):
            found |= metrics.moved(first, second)
    return found


def _wrong(turn: _Round, found: list[Metric]) -> list[Metric]:
    """A rank's own value may be printed beside the right one."""
    right = [each.expected for each in found if each.agrees(turn.rounding)]
    return [
        each
        for each in found
        if not each.agrees(turn.rounding)
        and not (each.actual.unit and any(metrics.look_alike(each.expected, other) for other in right))
    ]


def _explained(turn: _Round, wrong: Metric, own: set[metrics.Slot]) -> tuple[str, str, str]:
    """Return the cause, what is the matter, and the usual remedy. The other ranks have no part in `own`."""
    served, due = turn.served.total(), turn.due.total()
    on_ranks = {figure.value for part in turn.parts if (figure := metrics.slots(part).get(wrong.slot))}
    is_own = len(turn.parts) < turn.devices or len(on_ranks) > 1 or wrong.slot in own
    if is_own and not turn.is_whole_on_rank_0:
        share = f"it comes from rank 0's share: {sum(turn.parts[0].batches)} of {sum(turn.one.batches)} samples"
        return "metric-of-a-share", share, "all-reduce the sums and the counts, or evaluate all samples on one rank"
    if left_out := (turn.due - turn.served).total():
        matter = f"{left_out} of {due} samples reach no rank"
        return "metric-of-a-share", matter, "do not drop the last samples or batches of an evaluation"
    if due < served and not turn.is_whole_on_rank_0:
        remedy = "give the ranks shares without padding, or drop the repeats after gathering"
        return "padding-counted", f"the ranks evaluate {served} samples, and there are {due}", remedy
    if len({size for part in (*turn.parts, turn.one) for size in part.batches}) > 1 and wrong.gap < 0.25:
        matter = "it depends on how the samples fall into batches and ranks, as a mean of means does"
        return "metric-mean-of-means", matter, "add up the sums and the counts over all ranks, and divide once"
    remedy = "reduce sums and counts, or gather the predictions, and compute the metric once from those"
    return "metric-differs", "the ranks' results are not combined as one device's are", remedy


def _finding(turn: _Round, wrong: list[Metric], own: set[metrics.Slot]) -> Finding:
    worst = max(wrong, key=lambda each: each.gap)
    cause, matter, remedy = _explained(turn, worst, own)
    is_sure = worst.gap >= _SMALL and not (turn.one.narrow and turn.output_gap and cause == "metric-differs")
    shown = {each.label: each for each in (worst, *wrong)}
    return Finding(
        "fail" if is_sure else "warn",
        cause,
        f"a metric is {worst.gap:.2%} off that of one device with the same weights: {matter}",
        place(f"after step {turn.steps}", f"evaluated at {turn.parts[0].site}", worst.actual.site),
        some((f"{label} {each.actual.value:.6g}" for label, each in shown.items()), 3),
        some((f"{label} {each.expected.value:.6g}" for label, each in shown.items()), 3),
        remedy,
    )


def _compare(
    ranks: Sequence[Trace], one: Trace, chosen: set[metrics.Slot], own: set[metrics.Slot]
) -> Iterator[Outcome]:
    earlier: list[Figure] = []
    for number, turn in enumerate(_rounds(ranks, one)):
        found = metrics.among(chosen, turn.parts[0], turn.one, is_first=not number)
        # The best value so far may stem from evaluations in between, for which one device had its own weights.
        repeats = [each for each in found if any(metrics.look_alike(each.expected, old) for old in earlier)]
        found = [each for each in found if each not in repeats or each.agrees(turn.rounding)]
        earlier += [each.expected for each in found]
        site = turn.parts[0].site
        if _probes_a_training_batch(ranks[0], turn):
            yield skipped(f"the model's call at {site} is on a training batch, and so is no evaluation")
        elif not found:
            reason = "no number that rank 0 then prints, logs or saves, and one device does too, follows the weights"
            yield from [skipped(f"the evaluation at {site} shows no metric: {reason}")] if turn.steps else []
        elif not (wrong := _wrong(turn, found)):
            summary = "one device gives the same metrics for the ranks' weights"
            yield Pass({"metrics": len(found), "evaluations": 1}, summary=summary)
        elif reason := turn.why_unlike:
            yield skipped(f"the metrics of the evaluation at {site} cannot be compared: {reason}")
        else:
            yield _finding(turn, wrong, own)


def _readers(trial: Trial, ranks: list[Trace]) -> list[Trace]:
    """Ranks that share a batch evaluate on it once."""
    return [ranks[rank] for rank in trial.split.readers] if trial.split.computes_apart else ranks


def _differ(outcomes: list[Outcome]) -> bool:
    return any(isinstance(each, Finding) and each.cause for each in outcomes)


@lives.of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    run, ranks = lives.reaching(trial, has_evaluated)
    if not ranks[0].of(Evaluation):
        yield not_reached(ranks)
        return
    if not trial.baseline.steps:
        yield skipped("the script does not run on one device, so there is nothing to compare its metrics with")
        return
    taking = on_one_device(run, ranks)
    [one], [spoilt] = lives.side_by_side(trial, taking, on_one_device(run, ranks, "scramble"))
    ranks = _readers(trial, ranks)
    if not one.of(Evaluation):
        yield replace(found := not_reached([one]), message=f"on one device, {found.message}")
        return
    chosen = _moved_by(one, spoilt)
    outcomes = list(_compare(ranks, one, chosen, set()))
    local_buffers = any(len({part.buffers for part in turn.parts}) > 1 for turn in _rounds(ranks, one))
    if local_buffers and not all(isinstance(each, Pass) for each in outcomes):
        ranks = _readers(trial, lives.ranks_of(trial, replace(taking, name=f"{run.name}, again", devices=run.devices)))
        outcomes = [
            *_compare(ranks, one, chosen, set()),
            Note("The ranks' buffers differ, so all evaluated with rank 0's."),
        ]
    if _differ(outcomes):  # a figure that follows the training, or chance, is no metric of the evaluation
        control = replace(taking, name=f"{taking.name}, unsettled", life=replace(taking.life, unsettled=True))
        life = replace(taking.life, weights="scramble others")
        apart = replace(taking, name=f"{run.name}, others spoilt", devices=run.devices, life=life)
        [unsettled], [first, *_] = lives.side_by_side(trial, control, apart)
        for name, event in _by_name(unsettled).items():
            if any(turn.one.name == name for turn in _rounds(ranks, one)):
                chosen -= metrics.moved(_by_name(one)[name], event)
        own = {slot for event in first.of(Evaluation) for slot in metrics.slots(event)} - _moved_by(ranks[0], first)
        outcomes = [*_compare(ranks, one, chosen, own), *(each for each in outcomes if isinstance(each, Note))]
    compared = {turn.one.name for turn in _rounds(ranks, one)}
    for event in (event for event in ranks[0].of(Evaluation) if event.name.endswith(".0")):
        if event.name not in compared:
            yield skipped(f"one device did not come to the evaluation at {event.site}")
    yield from outcomes or [not_reached(ranks)]
