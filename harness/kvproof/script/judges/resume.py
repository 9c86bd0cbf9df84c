"""A restart from the files that the script saved goes on as the run does that was not interrupted."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvproof.guest.protocol.events import Load
from kvproof.guest.protocol.life import FileUse
from kvproof.guest.protocol.script import Change
from kvproof.model.passing import Pass
from kvproof.script.judges import lives, restarts, resumed_course, resumed_state, short_runs
from kvproof.script.judges.finding import Finding, Note, Outcome, place, skipped, unjudged
from kvproof.script.judges.restarts import Interruption
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_BROKEN = ("crashed", "hung", "refused", "late")
_HOW = "Give the arguments that make it resume, as in --resume-with '--resume out/last.pt'"


def _interruptions(trial: Trial) -> Iterator[Interruption | Finding]:
    """Each leaves its files for the runs that come next, so restart from one before asking for another."""
    run, ranks = lives.reaching(trial, restarts.resumable)
    if not restarts.resumable(ranks):
        yield lives.not_reached(ranks, "save a checkpoint and train on", "a shorter interval between saves")
        return
    for number, steps in enumerate(restarts.saves_to_try(ranks, trial.resume_with)):
        yield restarts.interrupt(trial, run, ranks, steps, resizes=not number)


def _line_of_load(cut: Interruption, restart: Sequence[Trace]) -> str:
    read = cut.files_read(restart)
    sites = [use.site for rank in restart for use in rank.of(FileUse) if use.how == "read" and use.path in read]
    loads = (load for rank in restart for load in rank.of(Load))
    return next((load.site for load in loads if load.path in read or (not load.path and load.site in sites)), "")


def _broken(cut: Interruption, restart: Sequence[Trace]) -> Trace | None:
    """Return the rank that broke a restart off, at a step that the uninterrupted run got past."""
    passed = len(cut.whole[0].steps) - cut.anchor(restart) + short_runs.finished(cut.whole)
    failed = [rank for rank in restart if rank.ending.how in _BROKEN and len(rank.steps) < passed]
    return min(failed, key=lambda rank: rank.ending.communicating, default=None)


def _did_not_resume(trial: Trial, cut: Interruption, restart: Sequence[Trace]) -> Finding:
    broken = _broken(cut, restart)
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
        reason = f"the restart broke off, perhaps through kvproof: {ending.error or ending.how}"
        return skipped(reason) if len(broken.steps) > 1 else unjudged("resume", reason)
    message = "the restart hangs" if ending.how == "hung" else f"the restart crashed: {ending.error}"
    where = place(where, f"update {len(broken.steps)} after the load" if broken.steps else "")
    pattern = "the script cannot go on from the checkpoint that it has saved"
    return Finding("fail", "resume-crash", message, place(where, ending.site), pattern=pattern, output=broken.output)


def _taken_an_older(cut: Interruption, restart: Sequence[Trace], anchor: int, words: list[str]) -> Iterator[Finding]:
    """A script that looks for its newest checkpoint may sort their numbers as text."""
    series = {re.sub(r"\d+", "", path) for path, steps in cut.files_read(restart).items() if steps == anchor}
    files = restarts.written(cut.ranks).items()
    named = {os.path.basename(os.path.normpath(word.partition("=")[2] if word[:1] == "-" else word)) for word in words}
    if any(re.search(r"\d", name) and name in path.split("/") for name in named for path in cut.files_read(restart)):
        return
    if newer := [max(steps) for path, steps in files if max(steps) > anchor and re.sub(r"\d+", "", path) in series]:
        yield Finding(
            "fail",
            "position-lost",
            "the restart takes an older checkpoint than the newest of its series",
            _line_of_load(cut, restart),
            f"that of step {anchor}",
            f"that of step {max(newer)}",
            "sort the checkpoints by their numbers, and not by their names",
        )


def _judge_restart(trial: Trial, cut: Interruption) -> Iterator[Outcome]:
    restart = cut.restart(trial, trial.devices)
    if not (anchor := cut.anchor(restart)):
        yield _did_not_resume(trial, cut, restart)
        return
    moment = f"the save after step {anchor}"
    yield from _taken_an_older(cut, restart, anchor, trial.resume_with)
    if broken := _broken(cut, restart):
        yield (crash := _crash(broken, moment))
        if crash.verdict != "skip":
            return
    if not all(anchor in restarts.held(rank) for rank in cut.ranks):
        yield skipped(f"the restart took {moment}, whose state was not kept. Name a later file in --resume-with")
    else:
        lost = list(resumed_state.compare(cut.ranks, restart, anchor))
        course = resumed_course.Course(trial, cut, restart, anchor)
        outcomes = [*lost, *course.compare(has_its_state=all(isinstance(each, Pass) for each in lost))]
        loaded = f"loaded at {line}" if (line := _line_of_load(cut, restart)) else ""
        for each in outcomes:
            yield replace(each, where=place(moment, each.where, loaded)) if isinstance(each, Finding) else each
        if cut.run.epoch_batches:
            yield Note("The save was reached with short epochs, so only the first steps of the restart were compared.")


def _left_unread(ranks: Sequence[Trace]) -> Iterator[Finding]:
    """A script may load a checkpoint without a restart, as between two phases or after a spike of the loss."""
    if all(rank.happened("state-unread") for rank in ranks):
        event = ranks[0].happened("state-unread")[0]
        yield Finding(
            "fail",
            "optimizer-state-lost",
            "the optimizer's settings are loaded from a distributed checkpoint, and its state is left there",
            event.site,
            "an empty state at the next step",
            f"what was saved as {event.detail}",
            "only the keys of the given dict are loaded, and a new optimizer has none: use get_optimizer_state_dict",
        )


@lives.of_a_sound_start
def judge(trial: Trial) -> Iterator[Outcome]:
    yield from _left_unread(lives.reaching(trial, restarts.resumable)[1])
    for cut in _interruptions(trial):
        outcomes = [cut] if isinstance(cut, Finding) else list(_judge_restart(trial, cut))
        yield from outcomes
        if any(isinstance(each, Finding) and each.verdict != "warn" for each in outcomes):
            return


@lives.of_a_sound_start
def judge_resized(trial: Trial) -> Iterator[Outcome]:
    """Which rates and samples are right on another device count is the script's own choice."""
    if isinstance(cut := next(_interruptions(trial)), Finding):
        yield cut
        return
    if not trial.baseline.steps:
        yield skipped("the script does not run on one device")
        return
    same, alone = cut.restart(trial, trial.devices), cut.restart(trial, 1)
    anchor = cut.anchor(alone)
    if not cut.anchor(same) or _broken(cut, same):
        yield skipped(f"the script did not resume on {trial.devices} devices")
    elif broken := _broken(cut, alone):
        yield skipped(f"the script does not take its checkpoint on one device: {broken.ending.error or 'it hangs'}")
    elif anchor not in restarts.held(cut.ranks[0]) or not anchor or not restarts.held(alone[0]):
        yield skipped("on one device, the script does not train on from the ranks' checkpoint")
    else:
        where = place(f"the save after step {anchor}", f"loaded at {_line_of_load(cut, alone)}")
        yield resumed_state.compare_resized(cut.ranks, same, alone[0], anchor, where)
