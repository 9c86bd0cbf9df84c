"""Chooses where a run is interrupted, and asks for the restarts on the files that it leaves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvproof.guest.protocol.epochs import LoaderUse
from kvproof.guest.protocol.events import Load, Save
from kvproof.guest.protocol.life import FileUse, Held, Life
from kvproof.script.judges import lives, replicas, short_runs
from kvproof.script.judges.lives import LifeRun
from kvproof.script.recording import Trace
from kvproof.script.sharding.assembly import assembled
from kvproof.script.trial import Trial

STEPS_AFTER = 3  # a save, at which all the state is compared
_CANDIDATES = 4  # the last saves, any of which a restart may take


def resumable(ranks: Sequence[Trace]) -> list[int]:
    """List the numbers of steps after which the script saved, and then went on training."""
    return sorted(steps for steps in lives.saves(ranks) if steps < lives.steps_taken(ranks))


def written(ranks: Sequence[Trace]) -> dict[str, list[int]]:
    """Return each file that was written along with a checkpoint, with the numbers of steps before each writing."""
    saves = lives.saves(ranks)
    found: dict[str, list[int]] = {}
    for steps, use in (moment for rank in ranks for moment in lives.moments(rank, FileUse)):
        if steps in saves and use.how in ("write", "rename"):
            inside = [
                path.removeprefix(use.source) for path in found if use.source and path.startswith(f"{use.source}/")
            ]
            for path in [use.path + each for each in inside] or [use.path]:
                found.setdefault(path, []).append(steps)
    return found


def _is_named(path: str, words: Sequence[str]) -> bool:
    values = (value for word in words for value in (word, word.partition("=")[2]))
    names = (os.path.normpath(os.path.expanduser(value)).lstrip("./") for value in values)
    return any(name and f"/{name}/" in f"{path}/" for name in names)


def starts_an_epoch(rank: Trace, steps: int) -> bool:
    return any(use.training for use in rank.steps[steps].of(LoaderUse))


def saves_to_try(ranks: Sequence[Trace], words: Sequence[str]) -> list[int]:
    """A save in the middle of the run, and of an epoch, has the most to lose.

    A late one also has a best metric and a count of bad epochs to lose, and may be at an epoch's end.
    """
    choices, files = resumable(ranks), written(ranks)
    if named := {steps for path, each in files.items() if _is_named(path, words) for steps in each}:
        choices = [steps for steps in choices if steps in named] or choices
    sizes = {steps: max(save.elements for save in each) for steps, each in lives.saves(ranks).items()}
    fullest = max(sizes[steps] for steps in choices)  # others may hold the weights alone
    choices = [steps for steps in choices if sizes[steps] >= 0.75 * fullest]
    within = [steps for steps in choices if not starts_an_epoch(ranks[0], steps)]
    middle = min(within or choices, key=lambda steps: abs(steps - min(len(ranks[0].steps), lives.EARLY_STEPS) / 2))
    late = max([steps for steps in choices if steps not in within] or choices)
    return [middle, late] if late != middle and late <= lives.EARLY_STEPS and short_runs.finished(ranks) else [middle]


def held(rank: Trace) -> dict[int, Held]:
    return dict(lives.moments(rank, Held))


def _same_weights(one: Held, other: Held) -> bool:
    return one.weights.keys() == other.weights.keys() and not replicas.split(0, [one.weights, other.weights])


@dataclass(frozen=True)
class Interruption:
    run: LifeRun  # the long run
    whole: list[Trace]  # its ranks
    ranks: list[Trace]  # of the same run again, ended soon after a save
    last_save: int

    def files_read(self, restart: Sequence[Trace]) -> dict[str, int]:
        """Return the checkpoint's files that a restart loaded before it trained, each with the step of its writing."""
        files = written(self.ranks)
        loads = {load.path or load.site for rank in restart for steps, load in lives.moments(rank, Load) if not steps}
        uses = (use for rank in restart for steps, use in lives.moments(rank, FileUse) if not steps)
        read = (use.path for use in uses if use.how == "read" and not loads.isdisjoint([use.path, use.site]))
        return {path: max(files[path]) for path in read if path in files}

    def anchor(self, restart: Sequence[Trace]) -> int:
        """Return the number of steps of the checkpoint that a restart has taken, or 0 if it took none."""
        first, saves, states = held(restart[0]).get(0), lives.saves(self.ranks), held(self.ranks[0])
        alike = [steps for steps, state in states.items() if first and _same_weights(state, first)]
        alike = [] if 0 in alike else alike  # the first steps of a warm-up may leave the weights as they were
        # A thread may begin to write a step later than the script took its state.
        alike = [steps for steps in alike if steps in saves] or [steps for steps in alike if steps + 1 in saves]
        return max(alike or self.files_read(restart).values(), default=0)

    def restart(self, trial: Trial, devices: int) -> list[Trace]:
        """On another device count, only the first step is taken, so that the files stay as they are."""
        left = len(self.whole[0].steps) - self.last_save
        resumed: list[int] = []  # its anchor, once every rank has shown its weights

        def until(ranks: Sequence[Trace]) -> bool:
            taken = lives.steps_taken(ranks)
            enough = taken >= left and not short_runs.finished(self.whole)
            if taken and not resumed:
                resumed.append(self.anchor(assembled(list(ranks), lends=bool(trial.split.places))))
            return enough or resumed == [0]

        life = Life(self.run.life.lengths, snapshots=list(range(STEPS_AFTER)))
        run = replace(self.run, name=f"restart at {self.last_save} on {devices}", purpose="restarting", devices=devices)
        steps = len(self.whole[0].steps) + 1 if devices == self.run.devices else 1
        return lives.ranks_of(trial, replace(run, life=life, steps=steps, until=until, files="take", share=0.4))


def interrupt(trial: Trial, run: LifeRun, whole: list[Trace], last: int, *, resizes: bool) -> Interruption:
    """Run up to a save and a few steps on. A restart on one device comes first, and may use the files up."""
    saves = sorted(lives.saves(whole))
    candidates = [steps for steps in saves if steps <= last][-_CANDIDATES:]
    snapshots = sorted({0, *(steps + more for steps in candidates for more in range(-1, STEPS_AFTER))})
    steps = min(last + STEPS_AFTER, len(whole[0].steps), *(steps for steps in saves if steps > last))
    life = Life(run.life.lengths, snapshots=snapshots)
    inputs = {os.path.dirname(load.path) for steps, load in lives.moments(whole[0], Load) if not steps}
    run = replace(run, rewrites=[path for path in written(whole) if os.path.dirname(path) not in inputs])
    run_up = replace(
        run, name=f"up to {last}", purpose="up to a save", life=life, steps=steps, files="leave", share=4.0
    )
    found = Interruption(run, whole, lives.ranks_of(trial, run_up), last)
    if resizes and trial.baseline.steps:
        [alone] = found.restart(trial, 1)
        changed = {use.path for use in alone.of(FileUse) if use.how in ("write", "rename")}
        if alone.of(Save) or changed & written(found.ranks).keys():
            found = replace(found, ranks=lives.ranks_of(trial, replace(run_up, name=f"{run_up.name} again")))
    return found
