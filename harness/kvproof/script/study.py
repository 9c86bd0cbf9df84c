"""Runs the trials that a request needs, and turns what the judges say into a run record."""

import shlex
import time
import traceback
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from kvproof.execution.machine import begin_run
from kvproof.model.record import WORST_FIRST, Result, RunRecord, TargetEnvironment, Verdict
from kvproof.script.interpreter import Interpreter
from kvproof.script.judges import completion, data, gradient, lifecycle, replicas, schedule
from kvproof.script.judges.finding import Finding, NeedsSolos, skipped
from kvproof.script.recording import Trace, Trial
from kvproof.script.request import MAX_STEPS, Request
from kvproof.script.stage import Stage

_COMPLETION, _GRADIENT = "protocol.completion", "equivalence.gradient"
JUDGES: dict[str, Callable[[Trial], Iterator[Finding]]] = {
    _COMPLETION: completion.judge,
    "init.once": lifecycle.judge,
    "replicas.start": replicas.judge_start,
    "replicas.drift": replicas.judge_drift,
    _GRADIENT: gradient.judge,
    "counts.schedule": schedule.judge,
    "data.coverage": data.judge_coverage,
    "data.order": data.judge_order,
}
_BLIND_SPOT = "A mistake that the script makes equally on one device is outside the sight of this check."


def _verdict(finding: Finding, request: Request) -> Verdict:
    return "known" if finding.cause in request.intended else finding.verdict


def _consult(judge: Callable[[Trial], Iterator[Finding]], trial: Trial) -> list[Finding]:
    """A fault in one judge must not cost the others' findings."""
    try:
        return list(judge(trial))
    except (ArithmeticError, LookupError, ValueError) as error:
        return [Finding("error", "own-fault", f"kvproof's judge failed: {error!r}", output=traceback.format_exc())]


def _require_gradients(findings: dict[str, list[Finding]], request: Request) -> None:
    """The gradients are the main question. A run that leaves it open may fail, but must not pass."""
    first = findings[_GRADIENT][0]
    if first.verdict == "skip" and all(_verdict(found[0], request) != "fail" for found in findings.values()):
        message = f"the gradients were not compared with one device's: {first.message}"
        findings[_GRADIENT] = [Finding("error", "gradients-not-judged", message, output=first.output)]


def _judge(stage: Stage, trial: Trial, request: Request) -> dict[str, list[Finding]]:
    """Return each check's findings, the worst first. More is run where a judge needs it."""
    if trial.alone.steps and completion.crashed_after_cut(trial):
        trial.cut_alone = stage.run_cut_alone()
    findings = {_COMPLETION: list(completion.judge(trial))}
    if findings[_COMPLETION][0].verdict == "error":
        return findings
    if (wanted := min(schedule.steps_wanted_alone(trial), 4 * MAX_STEPS)) > len(trial.alone.steps):
        trial.alone = stage.run_alone(wanted)
    for check, judge in JUDGES.items():
        try:
            found = _consult(judge, trial)
        except NeedsSolos:
            found = _consult(judge, stage.run_trial(trial.devices, trial.alone, solos=True))
        findings[check] = sorted(found, key=lambda finding: WORST_FIRST.index(_verdict(finding, request)))
    _require_gradients(findings, request)
    return findings


def _result(check: str, finding: Finding, trial: Trial, request: Request) -> Result:
    on_gpu = any(step.on_gpu for step in trial.ranks[0].steps)
    return Result(
        id=f"{request.name}/script/d{trial.devices}/w1/{check}",
        target=request.name,
        kvstore="script",
        devices=trial.devices,
        workers=1,
        device_mode="gpu-shared" if on_gpu else "simulated",
        check=check,
        verdict=_verdict(finding, request),
        cause=finding.cause,
        message=finding.message,
        replay=request.command(trial.devices),
        where=finding.where,
        seen=finding.seen,
        due=finding.due,
        pattern=finding.pattern,
        series=finding.series,
        notice=request.intended.get(finding.cause or "", ""),
        output=finding.output,
    )


def _notes(findings: dict[str, list[Finding]]) -> Iterator[str]:
    for check, found in findings.items():
        if found[0].verdict == "skip":
            yield f"{check} was not judged: {found[0].message}."
        elif found[0].verdict != "fail":
            yield from dict.fromkeys(finding.note for finding in found if finding.note)


def study(request: Request, interpreter: Interpreter, *, announce: Callable[[str], None] = lambda _: None) -> RunRecord:
    """Raises `CannotTell` if the interpreter cannot run the recorder."""
    run = begin_run(name=f"script {request.name}", seed=request.seed)
    run.arguments = shlex.join(request.arguments)
    results: list[Result] = []
    notes: dict[str, list[int]] = {}
    stage = Stage(request, interpreter)
    announce("running on 1 device")
    alone: Trace = stage.run_alone(request.steps)
    for devices in request.devices:
        announce(f"running on {devices} devices, with a replay on 1")
        began = time.monotonic()
        trial = stage.run_trial(devices, alone)
        findings, alone = _judge(stage, trial, request), trial.alone
        unjudged = [skipped("the script did not train as one job")]
        own = [_result(check, findings.get(check, unjudged)[0], trial, request) for check in JUDGES]
        results += [replace(result, duration_s=round((time.monotonic() - began) / len(own), 3)) for result in own]
        for note in _notes(findings):
            notes.setdefault(note, []).append(devices)
    for note, counts in notes.items():
        everywhere = len(counts) == len(request.devices)
        run.notes.append(note if everywhere else f"On {' and '.join(map(str, counts))} devices: {note}")
    unused = request.intended.keys() - {result.cause for result in results}
    run.notes += [f"Listed as intended, but not found: {', '.join(sorted(unused))}."] * bool(unused)
    run.notes += [interpreter.protection.note(stage.runs), _BLIND_SPOT]
    on_gpu = any(result.device_mode != "simulated" for result in results)
    run.environment.targets[request.name] = TargetEnvironment(
        driver="script", python=alone.python, gpus=int(on_gpu), packages=alone.packages
    )
    run.duration_s = round(time.time() - run.started_at.timestamp(), 3)
    return RunRecord(run=run, results=results)
