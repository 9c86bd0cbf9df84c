from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from kvproof.checks.registry import cells_of
from kvproof.config.matrix import Config
from kvproof.guest.faults import catalogue
from kvproof.matrix.request import Request
from kvproof.model.cell import WorldKey
from kvproof.model.record import Environment, Result, Run, RunRecord
from kvproof.tools.selftest import FaultRunner
from kvproof.tools.single_target import open_single_target


@pytest.fixture(scope="session")
def result_of():
    """Give a maker of results, with a plausible value for each field that is not named."""

    def make(check, verdict="pass", *, target="reference", kvstore="local", devices=2, workers=1, **fields):
        defaults = {
            "id": f"{target}/{kvstore}/d{devices}/w{workers}/{check}",
            "device_mode": "simulated",
            "cause": None if verdict in ("pass", "skip") else "wrong-sum",
            "replay": f"kvproof run --devices {devices} --check {check}",
        }
        world = {"target": target, "kvstore": kvstore, "devices": devices, "workers": workers}
        return Result(check=check, verdict=verdict, **world, **defaults | fields)

    return make


@pytest.fixture(scope="session")
def record_of():
    """Give a maker of run records. Night N has the id `night-N` and the commit `commit-N`, and starts on January N."""

    def make(results, *, night=1, faults=(), **fields):
        started = datetime(2025, 1, 1, 2, tzinfo=UTC) + timedelta(days=night - 1)
        defaults = {"id": f"night-{night}", "started": started.isoformat()}
        run = Run(**{**defaults, "environment": Environment(commit=f"commit-{night}"), **fields})
        return RunRecord(run=run, results=list(results), faults=list(faults))

    return make


@pytest.fixture(scope="session")
def reference():
    return open_single_target(Config(), Request())


@pytest.fixture(scope="session")
def under_fault(reference):
    """Give a player of one cell, such as `counts.schedule[factor,on-store]`, in a fault's world and with it planted.

    It returns the result, and whether the fault fired.
    """

    def play(name, label, *, devices=None):
        fault = catalogue()[name]
        world = WorldKey("reference", fault.kvstore, devices or fault.devices, fault.workers)
        cells = cells_of(world, reference.prepared.description.kvstores[fault.kvstore])
        runner.plant(fault)
        return runner.run(next(cell for cell in cells if cell.id == f"{world.id}/{label}"))

    with ExitStack() as resources:
        runner = FaultRunner(reference, resources, reference.prepared.target.deadline_s)
        yield play
