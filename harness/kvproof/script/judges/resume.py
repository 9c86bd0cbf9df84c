"""A restart from the files that the script saved goes on as the run does that was not interrupted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvproof.guest.protocol.events import Load
from kvproof.guest.protocol.script import Change
from kvproof.model.passing import Pass
from kvproof.script.judges import lives, restarts, resumed_course, resumed_state
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, unjudged
from kvproof.script.judges.restarts import Interruption
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_HOW = "Give the arguments that make it resume, as in --resume-with '--resume out/last.pt'"


def _interrupted(trial: Trial) -> Interruption | Finding:
    run, ranks = lives.reaching(trial, restarts.resumable)
    if restarts.resumable(ranks):
        return restarts.interrupt(trial, run, ranks)
    return lives.not_reached(ranks, "save a checkpoint and train on", "a shorter interval between saves")


def _line_of_load(restart: Sequence[Trace]) -> str:
    return next((load.site for rank in restart for load in rank.of(Load) if load.site), "")


def _broken(restart: Sequence[Trace]) -> Trace | None:
    """Return the rank that kept a restart from its first step."""
    failed = [rank for rank in restart if rank.ending.how in ("crashed", "hung", "refused", "late") and not rank.steps]
    return min(failed, key=lambda rank: rank.ending.communicating, default=None)


def _did_not_resume(trial: Trial, cut: Interruption, restart: Sequence[Trace]) -> Finding:
    broken = _broken(restart)
    what = f"broke off ({broken.ending.error or broken.ending.how})" if broken else "started anew"
    if not trial.resume_with:
        return skipped(f"run again on its own files, the script {what}. {_HOW}")
    files = ", ".join(sorted({"/".join(path.split("/")[-2:]) for path in restarts.written(cut.ranks)})[:6])
    message = f"with --resume-with the script {what}, and read none of the files that it had saved: {files}"
    return unjudged("resume", message, output=(broken or restart[0]).output)


def _crash(broken: Trace, where: str) -> Finding:
    ending = broken.ending
    ours = ending.limit or ending.own_fault or broken.refused_write or any(c.may_crash for c in broken.of(Change))
    if ours or ending.how == "late":
        return unjudged("resume", f"the restart broke off, perhaps through kvproof: {ending.error or ending.how}")
    message = "the ranks hang as they restart" if ending.how == "hung" else f"the restart crashed: {ending.error}"
    pattern = "the script cannot go on from the checkpoint that it has saved"
    return Finding("fail", "resume-crash", message, place(where, ending.site), pattern=pattern, output=broken.output)


@lives.of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    if isinstance(cut := _interrupted(trial), Finding):
        yield cut
        return
    restart = cut.restart(trial, trial.devices)
    if not (anchor := cut.anchor(restart)):
        yield _did_not_resume(trial, cut, restart)
        return
    moment = f"the save after step {anchor}"
    if broken := _broken(restart):
        yield _crash(broken, moment)
    elif not all(anchor in restarts.held(rank) for rank in cut.ranks):
        yield skipped(f"the restart took {moment}, whose state was not kept. Name a later file in --resume-with")
    else:
        lost = list(resumed_state.compare(cut.ranks, restart, anchor))
        narrow = any("16" in kind for kind in trial.ranks[0].steps[0].precision)
        course = resumed_course.Course(cut, restart, anchor, narrow=narrow)
        outcomes = [*lost, *course.compare(has_its_state=all(isinstance(each, Pass) for each in lost))]
        for each in outcomes:
            if isinstance(each, Finding) and each.cause:
                each = replace(each, where=place(moment, each.where, f"loaded at {_line_of_load(restart)}"))
            yield each
        if cut.run.epoch_batches:
            yield Note("The save was reached with short epochs, so only the first steps of the restart were compared.")


@lives.of_a_sound_start
def judge_resized(trial: Trial) -> Iterator[Outcome]:
    """Which rates and samples are right on another device count is the script's own choice."""
    if isinstance(cut := _interrupted(trial), Finding):
        yield cut
        return
    if not trial.baseline.steps:
        yield skipped("the script does not run on one device")
        return
    same, alone = cut.restart(trial, trial.devices), cut.restart(trial, 1)
    anchor = cut.anchor(alone)
    if not cut.anchor(same) or _broken(same):
        yield skipped(f"the script did not resume on {trial.devices} devices")
    elif broken := _broken(alone):
        yield skipped(f"the script does not take its checkpoint on one device: {broken.ending.error or 'it hangs'}")
    elif anchor not in restarts.held(cut.ranks[0]) or not anchor or not restarts.held(alone[0]):
        yield skipped("on one device, the script does not train on from the ranks' checkpoint")
    else:
        where = place(f"the save after step {anchor}", f"loaded at {_line_of_load(alone)}")
        yield resumed_state.compare_resized(cut.ranks, same, alone[0], anchor, where)
