"""Rounds, ordering and refusals."""

from kvproof.checks.check import SEVERAL_RANKS, CheckContext, check, require, where
from kvproof.checks.evidence import BARRIERS, REFUSALS
from kvproof.checks.needs import lacking
from kvproof.checks.store_plan import SUBTRACT, StorePlan, some_keys
from kvproof.checks.training_plan import TrainingPlan, on_worker, sites
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol import training_scenario as training
from kvproof.guest.protocol.operations import Delay, Die
from kvproof.guest.protocol.scenarios import Scenario

_LAG_S = 0.04
_NO_ROUNDS = "an asynchronous store has no rounds"


@check("protocol.fresh_reads", "E2", where(lambda context: context.ranks > 1, "push", "pushpull"))
def fresh_reads(context: CheckContext, verb: ops.Verb) -> Scenario:
    """A pull shows the round of this rank's push, and its update, even if another rank is late."""
    require(not context.offer.asynchronous, _NO_ROUNDS)
    plan = StorePlan(context, optimizer=SUBTRACT if context.offers("set_optimizer") else None)
    keys = some_keys(context, (2, 3), (5,))
    plan.init(keys)
    for late in (context.ranks - 1, 0):
        plan.everyone(Delay(late, _LAG_S))
        plan.round(list(keys), verb)
    return plan.scenario()


def _interleavings(context: CheckContext) -> tuple[str, ...]:
    has_rounds = context.ranks > 1 and not context.offer.asynchronous
    return ("", "last-round") if has_rounds and context.offers("set_optimizer") else ("",)


@check("protocol.exactly_once", "E1", _interleavings)
def exactly_once(context: CheckContext, variant: str) -> Scenario:
    """Each push is applied exactly once, however the ranks' messages interleave.

    Every rank pushes three times without waiting, and one starts late. The store subtracts each sum, so the order does
    not matter and the total is exact. This is all that an asynchronous store promises. In `last-round` each sum
    replaces the value instead, which must end as the sum of every rank's third push.
    """
    plan = StorePlan(context, optimizer=SUBTRACT if context.offers("set_optimizer") and not variant else None)
    shapes = some_keys(context, (2, 3), (5,))
    keys = tuple(shapes)
    plan.init(shapes)
    if context.ranks > 1:
        plan.everyone(Delay(context.ranks - 1, _LAG_S))
    for rank in plan.ranks:
        for _ in range(3):
            plan.push(rank, keys)
        plan.add(rank, ops.Call("pull", keys, outs=plan.outs(rank, keys)), ops.Wait())
    plan.meet()
    plan.all_pull(keys)
    return plan.scenario()


@check("protocol.duplicates", "E1", SEVERAL_RANKS)
def duplicates(context: CheckContext, _: str) -> Scenario:
    """A message that arrives twice counts once."""
    plan, keys = StorePlan(context, optimizer=SUBTRACT), some_keys(context, (2, 3), (5,))
    plan.init(keys)
    plan.add(context.ranks - 1, ops.Duplicate())
    for _round in range(3):
        plan.round(list(keys))
    return plan.scenario()


@check("protocol.barrier", "E3", SEVERAL_RANKS, needs=(BARRIERS,))
def barrier(context: CheckContext, _: str) -> Scenario:
    """No rank leaves a barrier before the last has entered it."""
    plan = StorePlan(context)
    for late in (context.ranks - 1, 0):
        plan.meet()
        plan.everyone(Delay(late, _LAG_S), ops.Barrier())
    return plan.scenario()


@check("protocol.dead_peer", "E3", SEVERAL_RANKS, needs=(REFUSALS,))
def dead_peer(context: CheckContext, _: str) -> Scenario:
    """When a rank dies, the others get an error. They neither hang nor carry on without it."""
    victim, why = context.ranks - 1, "a rank has died"
    if context.offers("trainer"):
        steps = TrainingPlan(context)
        doomed = training.Train((steps.window(),), refused=why)
        return steps.scenario("sgd", steps.train(1), Die(victim), doomed, site=on_worker(context))
    plan, shapes = StorePlan(context), some_keys(context, (2, 3))
    keys = tuple(shapes)
    plan.init(shapes)
    plan.round(keys, "pushpull")
    plan.everyone(Die(victim))
    for rank in range(victim):
        plan.add(rank, ops.Call("pushpull", keys, plan.buffers(rank, keys), plan.outs(rank, keys), refused=why))
    return plan.scenario()


@check("protocol.refusals", "F2", ("unknown-key", "push-shape", "pull-shape", "dtype"), needs=(REFUSALS,))
def refusals(context: CheckContext, mistake: str) -> Scenario:
    """A call with a wrong key, shape or dtype raises, and changes nothing.

    Where a store takes lists of any length, each such call has one array, since shortcuts for a single array tend to
    skip the checks. Only rank 0 makes a wrong push, so that one which is accepted shows at once and leaves no round
    half done. The same calls without the mistake follow, and must work.
    """
    if mistake == "dtype":
        require(context.offers("dtype_refusals"), lacking("dtype_refusals", context.offer))
    plan = StorePlan(context)
    (key, shape), (stranger, _) = some_keys(context, (2, 3), (2, 3)).items()
    plan.init({key: shape})
    wrong, why = {
        "unknown-key": (plan.recipe(shape), "the key was never initialised"),
        "dtype": (plan.recipe(shape, dtype="float64"), "the key has another dtype"),
    }.get(mistake, (plan.recipe((4, 3)), "the key has another shape"))
    devices = range(1 if context.offers("long_lists") else context.rank_devices)
    mistaken = plan.ranks if mistake == "pull-shape" else (0,)
    for rank in mistaken:
        keys = (stranger if mistake == "unknown-key" else key,)
        buffers = (tuple(plan.buffer(rank, wrong, device) for device in devices),)
        pull, push = ops.Call("pull", keys, outs=buffers, refused=why), ops.Call("push", keys, buffers, refused=why)
        plan.add(rank, pull if mistake == "pull-shape" else push)
    plan.all_pull([key])
    plan.round([key])
    if len(devices) < context.rank_devices:
        for rank in plan.turns():
            pushed, out = (plan.buffer(rank, plan.like(key), 0) for _ in range(2))
            plan.add(rank, ops.Call("push", (key,), ((pushed,),)), ops.Call("pull", (key,), outs=((out,),)))
            plan.add(rank, ops.Read(out))
    return plan.scenario()


@check("protocol.uneven_inputs", "E3 B2", where(lambda context: context.replicas > 1, "sgd", "momentum"))
def uneven_inputs(context: CheckContext, optimizer: str) -> Scenario:
    """Replicas may run out of batches at different times, and then go on together.

    Nobody hangs, a replica that ran out contributes nothing, and all end with the same weights and state.
    """
    plan = TrainingPlan(context)
    batches = tuple(tuple(plan.batch() for _ in range(1 + 2 * (replica % 2))) for replica in range(context.replicas))
    return plan.scenario(optimizer, training.RunOut(batches), plan.train(1), site=on_worker(context))


@check("protocol.assignment", "E2", sites)
def assignment(context: CheckContext, site: str) -> Scenario:
    """Weights that are assigned in mid-run are those that the next step starts from, and the momentum stays."""
    plan = TrainingPlan(context)
    assign = training.SetWeights("second", plan.parameter("assigned", (3, 5)).start)
    return plan.scenario("momentum", plan.train(2), assign, plan.train(2), site=site)


@check("protocol.stale_gradient", "E1", sites)
def stale_gradient(context: CheckContext, site: str) -> Scenario:
    """A gradient is used once: a step with no backward pass before it moves nothing."""
    plan = TrainingPlan(context)
    return plan.scenario("sgd", plan.train(1), training.StepAgain(), plan.train(1), site=site)
