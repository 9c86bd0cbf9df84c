"""Runs the trials that a request needs, and gathers their verdicts into a run record."""

import os
import shlex
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from kvproof.config.script import MAX_STEPS
from kvproof.execution.machine import begin_run
from kvproof.model.record import Result, RunRecord, TargetEnvironment
from kvproof.script import launch
from kvproof.script.interpreter import Interpreter
from kvproof.script.judges import completion, schedule
from kvproof.script.judges.finding import NeedsPatience, NeedsRankReplays, Outcome
from kvproof.script.judges.short_runs import NeedsShortRun
from kvproof.script.recording import Trace
from kvproof.script.request import Request
from kvproof.script.runner import ScriptRunner
from kvproof.script.trial import Trial
from kvproof.script.verdicts import COMPLETION, JUDGES, Verdicts, consult, stops_the_rest

_BLIND_SPOT = (
    "A mistake that the script makes equally on one device is outside the sight of this check. "
    "So is one that an optimizer makes inside its step, equally on all ranks."
)
_ON_CARDS = (
    "Each process had one card, whichever the script named. Collectives went through the host, over gloo, and each "
    "ended before its call returned. So NCCL was not run, and a missing wait() would not be seen."
)


def _rerun(check: str, first: Trial, again: Trial) -> list[Outcome]:
    """A second run stands in for the first only as far as it gets, so one that ends sooner is not judged."""
    if again.in_step >= first.in_step and (not again.patient or len(again.epochs) >= len(first.epochs)):
        return consult(check, again)
    return [completion.not_repeated(first, again)]


def _judge(runner: ScriptRunner, trial: Trial, announce: Callable[[str], None]) -> dict[str, list[Outcome]]:
    """Return what each check's judge says. More is run where a judge needs it."""

    def run_alone_for(wanted: int) -> None:
        if (steps := min(wanted, 4 * MAX_STEPS)) > len(trial.baseline.steps):
            trial.baseline = runner.run_alone(steps)

    def consult_with_short_runs(check: str) -> list[Outcome]:
        while True:
            try:
                return consult(check, trial)
            except NeedsShortRun as wanted:
                announce("running again, to see how the script ends")
                trial.short_runs.append(runner.run_short(wanted.epoch_batches, wanted.steps))

    run_alone_for(completion.steps_wanted_alone(trial))
    if trial.baseline.steps and completion.crashed_after_cut(trial):
        trial.cut_baseline = runner.run_cut_baseline()
    outcomes = {COMPLETION: consult_with_short_runs(COMPLETION)}
    if stops_the_rest(outcomes[COMPLETION]):
        return outcomes
    run_alone_for(schedule.steps_wanted_alone(trial))
    for check in (check for check in JUDGES if check != COMPLETION):
        try:
            outcomes[check] = consult_with_short_runs(check)
        except NeedsRankReplays:
            outcomes[check] = _rerun(check, trial, runner.run_trial(trial.devices, trial.baseline, solos=True))
        except NeedsPatience:
            announce("running again, to read more of the samples")
            alone = runner.run_alone(trial.steps, patient=True)
            outcomes[check] = _rerun(check, trial, runner.run_trial(trial.devices, alone, patient=True))
    return outcomes


def _changes(trial: Trial) -> Iterator[str]:
    traces = (trial.baseline, *trial.ranks)
    if changes := dict.fromkeys(event.detail for trace in traces for event in trace.happened("changed")):
        yield f"To set the device count, kvproof changed the script's {', '.join(changes)}."
    if trial.cards:
        yield _ON_CARDS
    for event in trial.baseline.happened("cards-unusable"):
        yield f"The script ran without this machine's GPUs, which its torch cannot use: {event.detail}"


def run_checks(
    request: Request, interpreter: Interpreter, *, announce: Callable[[str], None] = lambda _: None
) -> RunRecord:
    """Raises `CannotTell` if the interpreter cannot run the recorder."""
    run = begin_run(name=f"script {request.name}", seed=request.seed)
    run.arguments = shlex.join(request.arguments)
    results: list[Result] = []
    notes: dict[str, list[int]] = {}
    cards: set[str] = set()
    unused = set(request.intended)
    runner = ScriptRunner(request, interpreter)
    announce("running on 1 device")
    alone: Trace = runner.run_alone(request.steps)
    for devices in request.devices:
        announce(f"running on {devices} devices, with a replay on 1")
        began = time.monotonic()
        trial = runner.run_trial(devices, alone)
        verdicts = Verdicts(_judge(runner, trial, announce), trial, request)
        alone, each_s = trial.baseline, round((time.monotonic() - began) / len(verdicts.results), 3)
        results += [replace(result, duration_s=each_s) for result in verdicts.results]
        unused -= verdicts.causes
        cards |= trial.cards
        for note in (*verdicts.notes, *_changes(trial)):
            notes.setdefault(note, []).append(devices)
    for note, counts in notes.items():
        everywhere = len(counts) == len(request.devices)
        run.notes.append(note if everywhere else f"On {' and '.join(map(str, counts))} devices: {note}")
    run.notes += [f"Listed as intended, but not found: {', '.join(sorted(unused))}."] * bool(unused)
    run.notes += [*launch.notes(os.environ), interpreter.protection.note(runner.runs), _BLIND_SPOT]
    run.environment.targets[request.name] = TargetEnvironment(
        driver="script", python=alone.python, gpus=len(cards), packages=alone.packages
    )
    run.duration_s = round(time.time() - run.started_at.timestamp(), 3)
    return RunRecord(run=run, results=results)
