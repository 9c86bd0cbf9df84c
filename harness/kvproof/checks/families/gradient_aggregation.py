"""What becomes of the replicas' gradients on their way through a trainer, which may have no store to push to."""

from dataclasses import replace

from kvproof.checks.check import CheckContext, check, require, where
from kvproof.checks.families.equivalence import require_few_replicas
from kvproof.checks.training_plan import TrainingPlan, on_worker, sites
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import DType, Optimizer
from kvproof.guest.protocol.scenarios import Scenario


def _summed(context: CheckContext) -> int:
    """Return the number of replicas whose gradients make one update."""
    return context.rank_devices if context.offer.asynchronous else context.replicas


def _scaled(plan: TrainingPlan, scale: float, targets: tuple[int, int]) -> list[ops.Parameter]:
    """Return the usual model for batches of this scale. Each weight starts at -`scale`, 0 or `scale`."""
    return [
        replace(each, start=replace(each.start, low=-1, high=1, scale=scale), targets=targets)
        for each in plan.parameters()
    ]


@check(
    "aggregation.gradient_overflow",
    "A3",
    where(lambda context: _summed(context) > 1, "two-samples", "tied", "master-weights"),
    sites,
)
def overflow(context: CheckContext, variant: str, site: str) -> Scenario:
    """A mean gradient that float16 can hold does not overflow on the way.

    Each replica's own gradient is close to the largest float16, so any two add up to more than the type holds. It gets
    there as the sum over `two-samples`, or over both uses of a `tied` weight. Only the second overflows on two replicas
    where each first takes its own mean. `master-weights` does the same under `multi_precision`.
    """
    require_few_replicas(context)
    # No distance may reach half of the largest float16, since autograd doubles it for the slope of its square. And a
    # replica's own sum must fit, however many pieces its batch has.
    plan, scale = TrainingPlan(context), 2.0 ** (10 - (context.offer.batch_multiple - 1).bit_length())
    first, second = _scaled(plan, scale, (25, 30))
    tied = variant == "tied" or (variant == "master-weights" and context.offers("tied"))
    again = [replace(first, name="again", tied_to=first.name)] if tied else []
    return plan.scenario(
        "sgd",
        plan.train(1, size=1 if tied else 2, scale=scale),
        parameters=[first, *again, second],
        site=site,
        dtype="float16",
        multi_precision=variant == "master-weights",
    )


@check("aggregation.gradient_underflow", "A3", where(lambda context: context.replicas > 1, "float16", "bfloat16"))
def underflow(context: CheckContext, dtype: DType) -> Scenario:
    """Small gradients are not rounded away.

    Those in `float16` may be divided by the number of samples before they are added up, but not by hundreds, as a
    fixed guard against overflow would do. Those in `bfloat16` are too small for float16.
    """
    plan, scale = TrainingPlan(context), 2.0**-16 if dtype == "float16" else 2.0**-40
    require_few_replicas(context)
    train = plan.train(1, size=1, scale=scale)
    return plan.scenario("sgd", train, parameters=_scaled(plan, scale, (4, 7)), dtype=dtype)


# What one replica's targets are multiplied by: the sum fits the type, and not the next narrower one.
_LARGE = {"float16": 2.0**6, "float32": 2.0**16, "float64": 2.0**40}


def _precisions(context: CheckContext) -> tuple[str, ...]:
    if context.replicas == 1:
        return ()
    # Only an exact comparison can tell float16 from bfloat16.
    exact = context.replicas in (2, 4, 8) and context.offer.batch_multiple == 1 and not context.offer.asynchronous
    return ("float32", "float64", "float16") if exact else ("float32", "float64")


@check("aggregation.gradient_precision", "A3", _precisions)
def precision(context: CheckContext, dtype: DType) -> Scenario:
    """Small gradients survive beside one replica's large one.

    Their mean needs most of the bits of its type, so a narrower dtype anywhere on the way loses some.
    """
    plan = TrainingPlan(context)
    batches = (plan.batch(1, scale=1.0 if replica else _LARGE[dtype]) for replica in range(context.replicas))
    return plan.scenario("sgd", ops.Train(((tuple(batches),),)), dtype=dtype)


@check("aggregation.gradient_keys", "A4", where(lambda context: context.replicas > 1, "many", "by-replica"))
def key_identity(context: CheckContext, variant: str) -> Scenario:
    """A gradient reaches its own parameter, and no other.

    There are `many` parameters of one shape, whose names sort in another order than they are listed in. In
    `by-replica`, each replica leaves another one out of the second step, so that all hold equally many gradients.
    """
    plan = TrainingPlan(context)
    names = [f"layer{number}" for number in range(12)]
    parameters = [plan.parameter(name, (4,)) for name in names]
    if variant == "many":
        return plan.scenario("momentum", plan.train(2), parameters=parameters)
    require(not context.offer.asynchronous, "an asynchronous worker need not fetch a parameter that it did not use")
    odd = tuple(plan.batch(unused=(names[5 * replica % len(names)],)) for replica in range(context.replicas))
    train = ops.Train((plan.window(), (odd,)))
    return plan.scenario("momentum", train, parameters=parameters, site=on_worker(context))


def _aliasings(context: CheckContext) -> tuple[str, ...]:
    # Buffers are handled in one way for a lone replica, and in another for any larger number.
    tuned = context.replicas <= 2 and not context.offer.is_composed
    return (*sites(context), "accumulated", *(context.offer.tunings if tuned else ()))


@check("aggregation.gradient_aliasing", "A5", _aliasings)
def aliasing(context: CheckContext, variant: str) -> Scenario:
    """The optimizer keeps no hold on a gradient's buffer, which the next backward pass may write to.

    Momentum has no weight decay here, since adding that makes a copy of the gradient. Buffers are most often used
    again where gradients are `accumulated`, and under the driver's tunings.
    """
    plan = TrainingPlan(context)
    return plan.scenario(
        Optimizer("sgd", {"learning_rate": 0.125, "momentum": 0.5}),
        plan.train(passes=2 if variant == "accumulated" else 1),
        site=variant if variant in sites(context) else on_worker(context),
        tuning=variant if variant in context.offer.tunings else "",
    )
