"""Starting a job, and giving keys their first values."""

from kvproof.checks.check import SEVERAL_RANKS, CheckContext, check, require
from kvproof.checks.evidence import REFUSALS, RESOURCES
from kvproof.checks.store_plan import StorePlan, keys_of, some_keys
from kvproof.checks.training_plan import TrainingPlan, on_worker
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol.operations import Delay
from kvproof.guest.protocol.scenarios import LifecycleScenario, Scenario
from kvproof.model.scenario import Play

_NO_ENTRY = "the driver declares no entry points that join a job"
_RACING_KEYS = 208  # a race that takes one key in twenty is then missed once in 40,000 runs


@check("init.once", "E4", needs=(RESOURCES,))
def once(context: CheckContext) -> list[Play]:
    """The communication layer is built once, whichever entry point comes first.

    Each entry point is called first in new processes, then the others, then the first again. After every call the job
    must work, and hold no more sockets or communicators than one call needs.
    """
    names = context.offer.entry_points
    require(names, context.offer.lacks.get("probe", _NO_ENTRY))
    orders = [(*names[index:], *names[: index + 1]) for index in range(len(names))]
    return [context.play(LifecycleScenario(calls)) for calls in orders]


@check("init.again", "E4")
def again(context: CheckContext) -> Scenario:
    """A job that was shut down can be started again in the same processes."""
    require(context.offer.entry_points, context.offer.lacks.get("probe", _NO_ENTRY))
    first = context.offer.entry_points[0]
    return LifecycleScenario((first, "leave", first))


@check("init.key_once", "E4", ("int", "str"), needs=(REFUSALS,))
def key_once(context: CheckContext, kind: str) -> Scenario:
    """A second init of a key is refused, and changes nothing."""
    plan, shapes = StorePlan(context), keys_of(kind, [(2, 3)])
    keys = tuple(shapes)
    plan.init(shapes)
    for rank in plan.ranks:
        plan.add(rank, ops.Call("init", keys, plan.starts(rank, keys), refused="the key is already initialised"))
    plan.all_pull(keys)
    plan.round(keys)
    return plan.scenario()


@check("init.late_key", "E4")
def late_key(context: CheckContext) -> Scenario:
    """A key may be added after others are in use."""
    plan = StorePlan(context)
    (early, shape), (late, longer) = some_keys(context, (2, 3), (11,)).items()
    plan.init({early: shape})
    plan.round([early])
    plan.init({late: longer})
    plan.all_pull([late])
    plan.round([late, early])
    return plan.scenario()


@check("init.slow_first", "E4 C1", SEVERAL_RANKS)
def slow_first(context: CheckContext, _: str) -> Scenario:
    """A key is usable as soon as its init returns, even if rank 0 comes late."""
    plan, shapes = StorePlan(context), some_keys(context, (2, 3))
    keys = tuple(shapes)
    plan.declare(shapes)
    plan.everyone(Delay(0, 0.05))
    for rank in plan.ranks:
        plan.add(rank, ops.Call("init", keys, plan.starts(rank, keys)))
    plan.all_pull(keys)
    return plan.scenario()


def _first_round(context: CheckContext) -> Scenario:
    plan = StorePlan(context)
    keys = tuple(index if context.offers("int_keys") else f"p{index}" for index in range(_RACING_KEYS))
    plan.init(dict.fromkeys(keys, (2,)))
    for rank in plan.ranks:
        outs = tuple((plan.buffer(rank, plan.like(key, seed=0, low=-7, high=-7), 0),) for key in keys)
        for key, out, pushed in zip(keys, outs, plan.buffers(rank, keys), strict=True):
            plan.add(rank, ops.Call("pull", (key,), outs=(out,)), ops.Call("push", (key,), (pushed,)))
        plan.read(rank, outs)
        plan.pull(rank, keys[-1:])
    return plan.scenario()


def _first_steps(context: CheckContext) -> tuple[str, ...]:
    return () if context.offer.is_composed else ("", "store") if context.ranks > 1 else ("",)


@check("init.first_step", "E4 E2 C1", _first_steps)
def first_step(context: CheckContext, through: str) -> Scenario:
    """The first step may follow the set-up at once.

    Other checks wait for queued work after setting up. This one does not, and has 208 parameters, so that a race
    between a key's first pull and its first push shows on some of them. In `store` each key's push comes straight
    after its pull, which must still give the start value.
    """
    if through:
        require(not context.offer.asynchronous, "on an asynchronous store another rank's push may come first")
        return _first_round(context)
    plan = TrainingPlan(context)
    parameters = [plan.parameter(f"p{index}", (2,)) for index in range(_RACING_KEYS)]
    return plan.scenario("sgd", plan.train(1, size=1), parameters=parameters, site=on_worker(context), wait=False)
