"""Runs the script: alone, or as ranks with their replays."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvproof.guest.protocol.script import Plan
from kvproof.script import launch
from kvproof.script.interpreter import Interpreter
from kvproof.script.lockstep import Lockstep
from kvproof.script.process_monitor import ProcessMonitor
from kvproof.script.recording import Trace
from kvproof.script.request import Request
from kvproof.script.trial import ShortRun, Trial

_SHORT_RUN_SHARE = 1 / 40  # of the deadline


class ScriptRunner:
    def __init__(self, request: Request, interpreter: Interpreter) -> None:
        self._request, self._interpreter = request, interpreter
        self._folder = Path(tempfile.mkdtemp(dir=interpreter.scratch))  # of the next run
        self.runs = 0  # of the script; the ranks of one job count as one

    def run_alone(self, steps: int, *, patient: bool = False) -> Trace:
        return self._play([self._plan("alone", "baseline", steps=steps, patient=patient)], [])["alone"]

    def run_cut_baseline(self) -> Trace:
        """Run one device as a rank, whose first epoch is ended early if the steps run out within it."""
        return self._play([self._plan("rank0", "rank", listing_s=0)], [])["rank0"]

    def run_short(self, epoch_batches: list[int], steps: int) -> ShortRun:
        limit_s = self._request.deadline_s * _SHORT_RUN_SHARE
        job = {"world": len(epoch_batches), "steps": steps, "listing_s": 0, "limit_s": limit_s}
        plans = [self._plan(f"rank{at}", "rank", rank=at, epoch_batches=n, **job) for at, n in enumerate(epoch_batches)]
        return ShortRun(epoch_batches=epoch_batches, steps=steps, ranks=list(self._play(plans, []).values()))

    def run_trial(self, devices: int, alone: Trace, *, solos: bool = False, patient: bool = False) -> Trial:
        """Run the ranks, and beside them the replays if the script trains on one device."""
        job = {"world": devices, "patient": patient, **({"listing_s": 0} if solos else {})}
        ranks = [self._plan(f"rank{rank}", "rank", rank=rank, **job) for rank in range(devices)]
        replays = []
        if alone.steps and not patient:
            joined = {"replayed": list(range(devices)), "baseline_micro_batches": alone.steps[0].micro}
            replays = [self._plan("joint", "replay", **joined), self._plan("nudged", "replay", perturb=True, **joined)]
            replays += [self._plan(f"solo{rank}", "replay", replayed=[rank], detail=True) for rank in range(devices)]
        traces = self._play(ranks, replays if solos else replays[:2])
        return Trial(
            steps=self._request.steps,
            baseline=alone,
            ranks=[traces[plan.name] for plan in ranks],
            joined_replay=traces.get("joint", Trace()),
            perturbed_replay=traces.get("nudged", Trace()),
            rank_replays=[traces.get(f"solo{rank}", Trace()) for rank in range(devices)] if solos else [],
            declared_epochs=self._request.epochs,
            patient=patient,
        )

    def _plan(self, name: str, role: str, **fields: Any) -> Plan:
        request = self._request
        plan = Plan(
            name=name,
            role=role,
            folder=str(self._folder),
            log=str(self._folder / f"{name}.log"),
            script=request.script if request.module else os.path.abspath(request.script),
            module=request.script if request.module else "",
            arguments=list(request.arguments),
            steps=request.steps,
            seed=request.seed,
            cpu=request.cpu,
            listing_s=0 if role == "replay" else request.deadline_s,
        )
        return replace(plan, **fields)

    def _play(self, ranks: list[Plan], replays: list[Plan]) -> dict[str, Trace]:
        folder = self._folder
        for part in ("inbox", "tape"):
            (folder / part).mkdir(parents=True)
        plans = [
            replace(plan, position=position, variables=launch.variables(os.environ, rank=plan.rank, world=plan.world))
            for position, plan in enumerate(ranks + replays)
        ]
        self._interpreter.replace_processes(plans)
        self.runs += 1 + len(replays)
        monitors = {plan.name: ProcessMonitor(folder, plan.name) for plan in ranks + replays}
        everyone = list(monitors.values())
        lockstep = Lockstep(folder / "tape", everyone[: len(ranks)], everyone[len(ranks) :], self._request.deadline_s)
        while lockstep.advance():
            self._interpreter.pause()
        traces = {name: monitor.finish() for name, monitor in monitors.items()}
        for trace in traces.values():
            trace.refused_write = self._interpreter.protection.suspicion(trace.output, trace.ending.error)
        self._interpreter.replace_processes([])
        shutil.rmtree(folder, ignore_errors=True)
        self._folder = Path(tempfile.mkdtemp(dir=self._interpreter.scratch))
        return traces
