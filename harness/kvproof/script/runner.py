"""Runs the script: on one device, or as ranks with their replays. It finds by experiment how the script starts."""

import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kvproof.execution.message_router import Delivery
from kvproof.execution.removal import remove_tree
from kvproof.guest.layout import Layout
from kvproof.guest.protocol.script import Change, Imported, Plan
from kvproof.guest.protocol.shards import Split
from kvproof.script import launch, old_checkpoints
from kvproof.script.interpreter import Interpreter
from kvproof.script.job import Job
from kvproof.script.judges import moves
from kvproof.script.judges.finding import some
from kvproof.script.judges.lives import LifeRun
from kvproof.script.lockstep import Lockstep
from kvproof.script.progress import Progress
from kvproof.script.reach import Reach
from kvproof.script.recording import Trace
from kvproof.script.request import Request
from kvproof.script.sharding.assembly import assembled
from kvproof.script.trial import ShortRun, Trial

_SHORT_RUN_SHARE = 1 / 40  # of the deadline
_STEPS_AFTER_OVERFLOW = 8  # at most; the probe ends itself two iterations after it
_FIRST_LOOK = 4  # steps, which show whether the ranks are replicas
_TICK_S = 0.1  # the longest wait for a message, before the clocks are looked at
_DEVICES = "{devices}"
_NO_LIVES = "long runs are not made of a pipeline's stages"
_JOINED, _PERTURBED = "joined-replay", "perturbed-replay"


class _LaunchesItself(Exception):
    """The run is void: each process that was started as a rank has started ranks of its own."""


class ScriptRunner:
    def __init__(self, request: Request, interpreter: Interpreter, progress: Progress) -> None:
        self._request, self._interpreter, self._progress = request, interpreter, progress
        # A script may train in its own process on one device, and start others only for several.
        self._launch_one = self._launch_several = "command" if request.command else "ranks"
        self._shown_cards, self._cards_for_libraries = 0, False
        self._began = time.time() - 1  # a file system's clock is coarse
        self._hidden: list[str] = []
        self._imports: list[str] = []  # that the last run has shown to be worth sharing
        self.runs = 0  # of the script; the ranks of one job count as one

    def find_baseline(self) -> Trace:
        """Run the script on one device. If it will not train so, try it with more cards to count."""
        request, self._shown_cards, self._cards_for_libraries = self._request, 0, False
        first = self._afresh(self.run_baseline(request.steps))
        if first.steps or first.ending.how == "late" or not (request.cpu or self._interpreter.cards):
            return first
        self._shown_cards = max(request.devices)
        if (second := self.run_baseline(request.steps)).steps:
            return second
        self._shown_cards = 0
        self._cards_for_libraries = request.cpu and first.ending.how == "crashed"  # one of them may insist on CUDA
        if self._cards_for_libraries and (third := self.run_baseline(request.steps)).steps:
            return third
        self._cards_for_libraries = False
        return first

    def _afresh(self, baseline: Trace) -> Trace:
        """If the script resumes from files that it finds, return its run without them, provided that it trains so."""
        if self._interpreter.protection.is_the_kernels and not self._hidden:
            for paths in old_checkpoints.ways_to_hide(baseline, self._request.arguments):
                self._hidden = paths
                if (again := self.run_baseline(self._request.steps)).steps and not again.happened("resumes"):
                    return again
            self._hidden = []
        return baseline

    def run_baseline(self, steps: int, *, patient: bool = False) -> Trace:
        plan = replace(self._plan("baseline", "baseline"), steps=steps, patient=patient)
        try:
            return self._play("baseline on 1 device", [plan])[plan.name][0]
        except _LaunchesItself:
            self._launch_one = self._launch_several = "script"
            return self.run_baseline(steps, patient=patient)

    def run_cut_baseline(self) -> Trace:
        """Run one device as a rank, whose first epoch is ended early if the steps run out within it."""
        plan = replace(self._plan("ranks", "rank"), listing_s=0)
        return self._play("baseline with a short first epoch", [plan])[plan.name][0]

    def run_short(self, epoch_batches: list[int], steps: int) -> ShortRun:
        plan = replace(self._plan("ranks", "rank"), world=len(epoch_batches), steps=steps, listing_s=0)
        plan = replace(plan, batches_by_rank=epoch_batches, limit_s=self._request.deadline_s * _SHORT_RUN_SHARE)
        ranks = self._play("short epochs, to see how the script ends", [plan])[plan.name]
        return ShortRun(epoch_batches=epoch_batches, steps=steps, ranks=ranks)

    def run_scaler_probe(self, devices: int, rescale_after: int, overflow_at: int) -> list[Trace]:
        plan = replace(self._plan("ranks", "rank"), world=devices, steps=overflow_at + _STEPS_AFTER_OVERFLOW)
        plan = replace(plan, listing_s=0, rescale_after=rescale_after, overflow_at=overflow_at)
        return self._play("another loss scale, and an overflow on one rank", [plan])[plan.name]

    def run_nudged(self, split: Split, sizes: dict[str, float], steps: int) -> list[list[Trace]]:
        plan = replace(self._plan("ranks", "rank"), world=split.layout.devices, steps=steps, listing_s=0, split=split)
        plans = [replace(plan, nudges={name: sign * size for name, size in sizes.items()}) for sign in (1, -1)]
        return [self._play("the slope of the loss", [each])[plan.name] for each in plans]

    def run_trial(
        self,
        devices: int,
        baseline: Trace,
        split: Split | None = None,
        *,
        rank_replays: bool = False,
        patient: bool = False,
        in_vain: Callable[[Trial], bool] | None = None,
    ) -> Trial:
        """Run the ranks, with the replays beside them. With no `split`, they are taken for replicas.

        `in_vain` is asked once, after a few steps, whether to end the run there.
        """
        split = split or Split(Layout(data=devices))
        ranks = replace(self._plan("ranks", "rank"), world=devices, patient=patient, split=split)
        if rank_replays:
            ranks = replace(ranks, listing_s=0, detail=True)
        is_alone = split.computes_apart and not baseline.steps  # a mirrored replay would only repeat the ranks
        replays = [] if patient or is_alone else self._replays(split, baseline, of_each_rank=rank_replays)
        purpose = "reading more samples" if patient else f"with {len(replays)} replays"

        def ends_early(so_far: list[Trace]) -> bool:
            return bool(
                in_vain and in_vain(Trial(steps=_FIRST_LOOK, baseline=baseline, ranks=assembled(so_far, lends=False)))
            )

        try:
            traces = self._play(f"ranks on {devices} devices, {purpose}", [ranks, *replays], ends_early=ends_early)
        except _LaunchesItself:
            self._launch_several = "script"
            if not baseline.steps and self._launch_one == "ranks":  # it may train in a child that joins no group
                self._launch_one = "script"
                baseline = self.find_baseline()
            return self.run_trial(devices, baseline, split, rank_replays=rank_replays, patient=patient, in_vain=in_vain)
        replayed = [traces[plan.name][0] for plan in replays] or [Trace(), Trace()]
        return Trial(
            steps=self._request.steps,
            baseline=baseline,
            ranks=traces[ranks.name],
            joined_replay=replayed[0],
            perturbed_replay=replayed[1],
            rank_replays=replayed[2:],
            mirrored=not baseline.steps,
            declared_epochs=self._request.epochs,
            patient=patient,
            no_lives=self._why_no_lives() or _NO_LIVES * (split.layout.pipeline > 1),
            split=split,
            resume_with=shlex.split(self._request.resume_with),
        )

    def _why_no_lives(self) -> str:
        if not self._interpreter.protection.is_the_kernels:
            return "a long run would overwrite your checkpoints, so it is made only where the kernel holds writes back"
        return "" if self._request.reach_s else "--reach is 0"

    def run_lives(self, runs: Sequence[LifeRun], split: Split) -> dict[str, list[Trace]]:
        """Make these long runs side by side, and return their ranks by name."""
        plans, limits = [], []
        for number, run in enumerate(runs):
            plan = replace(self._plan(f"life{number}", "life"), world=run.devices, steps=run.steps, listing_s=0)
            life = replace(run.life, began=self._began, folder=self._folder_of_weights(run))
            plan = replace(plan, split=split) if run.devices == split.layout.devices else plan
            plan = replace(plan, life=life, takes_files=run.files == "take", leaves_files=bool(run.files))
            plan = replace(plan, seed=plan.seed + plan.takes_files)  # an unseeded script does not draw the same again
            plan = replace(plan, hidden=old_checkpoints.in_the_way_of(run.rewrites))
            added = shlex.split(self._request.resume_with) if plan.takes_files else []
            batches = [run.epoch_batches] * run.devices
            plans.append(replace(plan, arguments=[*plan.arguments, *added], batches_by_rank=batches))
            limits.append(Reach(run, self._request.reach_s, self._request.steps))
        traces = self._play(runs[0].purpose, plans, limits)
        return {run.name: traces[plan.name] for run, plan in zip(runs, plans, strict=True)}

    def _folder_of_weights(self, run: LifeRun) -> str:
        keeps = run.life.weights == "keep"
        folder = self._interpreter.scratch / f"weights of {run.name if keeps else run.life.folder}"
        if keeps:
            remove_tree(folder)
            folder.mkdir()
        return str(folder)

    def _replays(self, split: Split, baseline: Trace, *, of_each_rank: bool) -> list[Plan]:
        """A script that refuses one device gets a whole job for each replay, whose ranks are all fed alike."""
        plan = replace(self._plan(_JOINED, "replay"), world=1 if baseline.steps else split.layout.devices, listing_s=0)
        plan = replace(plan, split=split, changes_weights=moves.changes_weights(baseline))
        micro_batches = baseline.steps[0].micro if baseline.steps else 0
        joined = replace(plan, replayed=split.readers, baseline_micro_batches=micro_batches)
        replays = [replace(joined, detail=split.layout.pipeline > 1), replace(joined, name=_PERTURBED, perturb=True)]
        if of_each_rank:
            replays += [replace(plan, name=f"rank{n}-replay", replayed=[n], detail=True) for n in split.readers]
        return replays

    def _plan(self, name: str, role: str) -> Plan:
        """Return what a job's processes have in common, for one device."""
        request = self._request
        return Plan(
            name=name,
            role=role,
            folder="",
            log="",
            script=request.script if request.module or not request.script else os.path.abspath(request.script),
            module=request.script if request.module else "",
            arguments=list(request.arguments),
            steps=request.steps,
            seed=request.seed,
            cpu=request.cpu,
            listing_s=request.deadline_s,
        )

    def _job(self, plan: Plan, folder: Path, position: int) -> Job:
        count = str(plan.world)
        arguments = [word.replace(_DEVICES, count) for word in plan.arguments]
        plan = replace(
            plan,
            folder=str(folder),
            arguments=arguments,
            command=f"{self._request.command.replace(_DEVICES, count)} {shlex.join(arguments)}".strip(),
            launch=self._launch_one if plan.world == 1 else self._launch_several,
            shown_cards=self._shown_cards if plan.world == 1 else 0,
            cards_for_libraries=self._cards_for_libraries,
            position=position,
            hidden=[*self._hidden, *plan.hidden],
        )
        if plan.launch != "ranks":
            variables = launch.variables_for_launcher(world=plan.world)
            return Job([replace(plan, log=str(folder / f"{plan.name}.log"), variables=variables)])
        return Job(
            [
                replace(
                    plan,
                    rank=rank,
                    log=str(folder / f"{plan.name}.{rank}.log"),
                    variables=launch.variables(os.environ, rank=rank, world=plan.world),
                )
                for rank in range(plan.world)
            ]
        )

    def _changes(self, plan: Plan) -> list[Change]:
        """Return those that no process can notice by itself."""
        made = [f"its random generators started from --seed {self._request.seed}, differently on each rank"]
        made += launch.changes(os.environ, as_ranks=plan.launch == "ranks")
        if plan.hidden:
            hidden = some(map(os.path.relpath, plan.hidden))
            made.append(f"an earlier run's {hidden} was hidden from it")
        if plan.shown_cards:
            made.append(f"on one device it counted {plan.shown_cards} cards, since it does not train with fewer")
        if plan.cards_for_libraries:
            made.append("its libraries were told that CUDA is available, since it crashes otherwise")
        if plan.overflow_at:
            made.append("in one short run its loss scale was lowered, and one rank's gradient was made to overflow")
        if plan.role == "replay":
            made.append("the replays were given the ranks' weights, samples, random draws and, to step, gradients")
            if plan.world > 1:
                made.append("each replay was a whole job whose ranks were fed alike, since it does not train on one")
        return list(map(Change, made))

    def _play(
        self,
        title: str,
        plans: Sequence[Plan],
        limits: Sequence[Reach] = (),
        ends_early: Callable[[list[Trace]], bool] | None = None,
    ) -> dict[str, list[Trace]]:
        """Run these jobs side by side, and return their ranks' traces.

        With `limits`, each job runs by itself up to its own. Otherwise all but the first replay the first.
        """
        folder = Path(tempfile.mkdtemp(dir=self._interpreter.scratch))
        (folder / "tape").mkdir()
        jobs = [self._job(plan, folder, sum(each.world for each in plans[:n])) for n, plan in enumerate(plans)]
        teams = [[job] for job in jobs] if limits else [jobs]
        locksteps = [Lockstep(folder / "tape", first, others, self._request.deadline_s) for first, *others in teams]
        self._interpreter.start_run([plan for job in jobs for plan in job.plans], self._imports)
        self.runs += len(jobs)
        try:
            while [lockstep for lockstep in locksteps if lockstep.advance()]:
                self._progress.show(title, _state(jobs))
                _deliver(self._interpreter.messages(_TICK_S), locksteps)
                for limit, job in zip(limits, jobs, strict=False):
                    limit.enforce(job)
                if any(job.launches_itself for job in jobs):
                    raise _LaunchesItself
                if ends_early and jobs[0].steps >= _FIRST_LOOK:
                    if ends_early([rank.trace for rank in jobs[0].ranks]):
                        break
                    ends_early = None
        except BaseException:
            self._interpreter.end_run()
            remove_tree(folder)
            raise
        _deliver(self._interpreter.end_run(), locksteps)
        traces = {job.plan.name: job.finish(self._interpreter.protection, self._changes(job.plan)) for job in jobs}
        for plan in plans:
            traces[plan.name] = assembled(
                traces[plan.name], lends=plan.role in ("rank", "life") and bool(plan.split.places)
            )
        self._imports = [name for event in traces[plans[0].name][0].of(Imported) for name in event.modules]
        remove_tree(folder)
        return traces


def _deliver(deliveries: Iterable[Delivery], locksteps: Sequence[Lockstep]) -> None:
    for delivery in deliveries:
        for lockstep in locksteps:
            lockstep.deliver([delivery])


def _state(jobs: Sequence[Job]) -> str:
    wanted = jobs[0].plan.steps
    taken = min(wanted, jobs[0].steps)
    if any(rank.listing for rank in jobs[0].ranks):
        return "listing the rest of the epoch"
    if jobs[0].plan.role == "life" and taken:
        return f"step {taken}"
    return f"step {taken} of {wanted}" if taken else "starting"
