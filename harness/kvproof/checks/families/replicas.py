"""Replicas against each other."""

from kvproof.checks.check import CheckContext, check, where
from kvproof.checks.evidence import STATES
from kvproof.checks.store_plan import StorePlan, some_keys
from kvproof.checks.training_plan import TrainingPlan, sites
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol.scenarios import Scenario


@check("replicas.broadcast", "C1", ("init", "broadcast"))
def broadcast(context: CheckContext, verb: str) -> Scenario:
    """Every device gets the value that rank 0 gave a key.

    Each rank offers a value of its own.
    """
    plan, shapes = StorePlan(context), some_keys(context, (1,), (5, 3), (5, 3))
    keys = tuple(shapes)
    if verb == "init":
        plan.init(shapes)
        plan.all_pull(keys)
        return plan.scenario()
    plan.declare(shapes)
    for rank in plan.ranks:
        starts, outs = plan.starts(rank, keys), plan.outs(rank, keys)
        plan.add(rank, ops.Call("broadcast", keys, starts, outs))
        plan.read(rank, outs)
    return plan.scenario()


@check("replicas.start", "C1", where(lambda context: context.replicas > 1, "dense", "frozen", "buffer"), sites)
def start(context: CheckContext, role: str, site: str) -> Scenario:
    """Replicas that were built with different weights start from the first one's.

    That holds for frozen parameters and buffers too, which no later step would bring together.
    """
    plan = TrainingPlan(context)
    parameters = [*plan.parameters(), plan.parameter("extra", (4,), role=role)]
    return plan.scenario("sgd", plan.train(2), parameters=parameters, site=site, distinct_starts=True)


@check("replicas.agreement", "C2", ("momentum", "adam"), sites, wants=(STATES,))
def agreement(context: CheckContext, optimizer: str, site: str) -> Scenario:
    """After every step, weights and optimizer state are bit for bit the same on all replicas.

    The inputs round, so replicas that add up in different orders diverge. An asynchronous store promises no
    agreement: there each worker must hold the weights as they were after its own push.
    """
    plan = TrainingPlan(context)
    return plan.scenario(optimizer, plan.train(4, scale=1.1), site=site, also=["state"])
