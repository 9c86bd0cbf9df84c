"""The worker's side of a run: it takes cells one after another, and gives each a finished result."""

import contextlib
import functools
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from kvproof.execution.machine import describe_machine
from kvproof.matrix import gpus, notebooks
from kvproof.matrix.known import apply_known
from kvproof.matrix.plan import Plan
from kvproof.matrix.targets import Prepared, prepare
from kvproof.model.cell import Cell, WorldKey
from kvproof.model.errors import CannotTell
from kvproof.model.passing import Pass, conclude
from kvproof.model.record import DeviceMode, Result
from kvproof.model.storage import to_json

if TYPE_CHECKING:
    from kvproof.matrix.runner import Runner


class Outcome(Struct, frozen=True):
    """What a worker sends for one cell. The evidence is a scenario file's text, since a worker may be far away."""

    result: Result
    evidence: str = ""


class _Refusal(CannotTell):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@functools.cache
def _machine_gpus() -> int:
    return len(gpus.visible(len(describe_machine().gpus)))


class Bench:
    """Keeps one target's processes and one world's GPUs between cells.

    `folder` holds the config on this machine. A `remote` bench prepares each target again, since neither the
    controller's interpreters nor its GPUs are here.
    """

    def __init__(self, plan: Plan, folder: Path, *, remote: bool = False) -> None:
        self._plan = plan
        self._folder = folder
        self._prepared: dict[str, Prepared] = {} if remote else dict(plan.prepared)
        self._broken = dict(plan.broken)
        self._world_resources = contextlib.ExitStack()
        self._world: WorldKey | None = None
        self._leased: list[str] = []
        self._runner_resources = contextlib.ExitStack()
        self._runners: dict[tuple[str, ...], Runner] = {}  # one at most, under its target and GPUs

    def run(self, cell: Cell) -> Outcome:
        """Judge a cell. Whatever goes wrong becomes an `error` result."""
        try:
            outcome = self._run_notebook(cell) if cell.check == notebooks.CHECK else self._run_on_target(cell)
        except CannotTell as error:
            cause = error.cause if isinstance(error, _Refusal) else "environment"
            return Outcome(self._plan.error(cell, cause, str(error)))
        except Exception as error:
            self.close()
            result = self._plan.error(cell, "internal", f"kvproof raised {type(error).__name__}: {error}")
            return Outcome(replace(result, output=traceback.format_exc()))
        result = apply_known(replace(outcome.result, replay=self._plan.replay(cell)), self._plan.config.known)
        return Outcome(result, outcome.evidence)

    def leave_world(self) -> None:
        """End the current world's processes, then let its GPUs go."""
        self._world = None
        with self._world_resources:
            for runner in self._runners.values():
                runner.close_worlds()

    def close(self) -> None:
        self._runners.clear()
        try:
            self._runner_resources.close()
        finally:
            self.leave_world()

    def _enter(self, world: WorldKey, gpu_count: int) -> list[str]:
        """Return the GPUs that this world holds."""
        if gpu_count < (required := self._plan.config.require_gpus):
            raise _Refusal("too-few-gpus", f"The run requires {required} GPU(s), and {world.target} sees {gpu_count}.")
        if world != self._world:
            self.leave_world()
            lease = gpus.lease(gpus.visible(gpu_count), world.devices * world.workers)
            self._leased = self._world_resources.enter_context(lease)
            self._world = world
        return self._leased

    def _target(self, name: str) -> Prepared:
        if name not in self._prepared and name not in self._broken:
            recipe = next(recipe for recipe in self._plan.config.targets if recipe.target.name == name)
            try:
                self._prepared[name] = prepare(recipe, self._folder)
            except CannotTell as error:
                self._broken[name] = str(error)
        if name in self._broken:
            raise CannotTell(self._broken[name])
        return self._prepared[name]

    def _run_on_target(self, cell: Cell) -> Outcome:
        from kvproof.matrix.runner import Runner

        prepared = self._target(cell.world.target)
        leased = self._enter(cell.world, prepared.description.gpus)
        key = (cell.world.target, *leased)
        if key not in self._runners:
            self._runners.clear()
            self._runner_resources.close()
            runner = Runner(prepared.target, prepared.description, seed=self._plan.config.seed, gpus=leased or None)
            self._runners[key] = self._runner_resources.enter_context(runner)
        result, evidence = self._runners[key].run(cell)
        return Outcome(result, to_json(evidence) if evidence else "")

    def _run_notebook(self, cell: Cell) -> Outcome:
        config, devices = self._plan.config, cell.world.devices
        leased = self._enter(cell.world, _machine_gpus())
        notebook = self._folder / notebooks.by_name(config.notebooks)[cell.variant]
        started = time.monotonic()
        found = notebooks.validate(notebook, devices=devices, gpus=leased, deadline_s=config.notebook_deadline_s)
        mode: DeviceMode = "simulated" if not leased else "gpu" if len(leased) == devices else "gpu-shared"
        duration_s = round(time.monotonic() - started, 3)
        blank = replace(self._plan.error(cell, "no-result", ""), device_mode=mode, duration_s=duration_s)
        return Outcome(conclude(blank, found) if isinstance(found, Pass) else replace(blank, **found))
