"""The fork server of a script: it holds writes back, imports torch once, and forks the processes of each run."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvproof.guest.channel import Channel, dial
from kvproof.guest.fork_server import Child, ForkServer, explain, refuse
from kvproof.guest.protocol.control import FORK_SERVER, AboutWorld, Broken
from kvproof.guest.protocol.script import Plan, ServerReady, ServerSpec, StartRun

from . import census, descendants, preload, sandbox


class _ScriptServer(ForkServer):
    """Serves one run at a time."""

    def __init__(self, channel: Channel, protection: sandbox.Sandbox, found: census.Census) -> None:
        super().__init__(channel)
        self._sandbox, self._census = protection, found
        self._left: list[str] = []  # the jobs whose files outlast their run
        descendants.adopt_orphans()
        self._own = set(descendants.below(os.getpid()))  # a library may have started some

    def start(self, request: AboutWorld) -> None:
        if not isinstance(request, StartRun):
            raise ValueError(f"a script's fork server takes no {type(request).__name__}")
        if not self._census.cards:  # an import could start CUDA
            preload.import_modules(request.imports)
        taken = [plan.name for plan in request.plans if plan.takes_files]
        self._sandbox.prepare((plan.name for plan in request.plans), kept=taken)
        self._left = [plan.name for plan in request.plans if plan.leaves_files]
        for plan in request.plans:
            child = Child(request.number, plan.name, plan.rank if plan.launch == "ranks" else None)
            self.fork(child, plan.log, plan.variables, partial(self._run, plan))

    def release(self, number: int) -> None:
        descendants.kill_all(but=self._own)  # torchrun gives each worker a session of its own
        self._sandbox.prepare([], kept=self._left)

    def _run(self, plan: Plan) -> None:
        from . import process

        plan = replace(plan, shelter=self._sandbox.enter(plan.name))
        self._sandbox.hide([] if plan.takes_files else plan.hidden)
        if not plan.cpu:
            plan = replace(plan, cards=list(self._census.cards), cards_problem=self._census.problem)
        process.run(plan)


def serve(spec: ServerSpec) -> None:
    sys.dont_write_bytecode = True
    channel = dial(spec.contact, FORK_SERVER, 0)
    listed = census.wake_driver()
    protection, protected = sandbox.start(Path(spec.scratch), spec.places, spec.protection)
    if protection is None:
        return refuse(channel, ServerReady(protected))
    try:
        importlib.import_module(f"{__package__}.process")
    except Exception as error:
        lacks_torch = isinstance(error, ModuleNotFoundError) and error.name in (None, "torch")
        advice = "it has no torch. Name the interpreter that runs your script with --python."
        return refuse(channel, Broken(FORK_SERVER, advice if lacks_torch else explain(error)))
    found = census.take(listed)
    # Imports that would start CUDA are left to each process.
    for imports in (partial(preload.import_shared, Path(spec.file), Path(spec.root)), preload.import_dynamo):
        if not found.cards or census.survives(imports):
            imports()
            break
    _ScriptServer(channel, protection, found).serve(ServerReady(protected, len(found.cards)))
