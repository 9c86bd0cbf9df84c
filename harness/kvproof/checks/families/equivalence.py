"""Training on N devices against the oracle's run on one."""

import math
from collections.abc import Sequence

from kvproof.checks.check import CheckContext, check, require, where
from kvproof.checks.evidence import GRADIENTS
from kvproof.checks.network_plan import splits_a_network
from kvproof.checks.stock_plan import stock_scenario, stock_variants
from kvproof.checks.store_plan import StorePlan, some_keys
from kvproof.checks.training_plan import OPTIMIZERS, TrainingPlan, on_worker, sites
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec, DType
from kvproof.guest.protocol.scenarios import Scenario

_MOST_16_BIT_REPLICAS = 8


def require_few_replicas(context: CheckContext) -> None:
    """Skip a cell in 16 bits that cannot be compared exactly, if it has too many replicas."""
    reason = "16-bit rounding over so many replicas would hide the part of one"
    require(context.replicas <= _MOST_16_BIT_REPLICAS, reason)


@check("equivalence.store", "B1", ("momentum", "adam"))
def store(context: CheckContext, optimizer: str) -> Scenario:
    """An optimizer on the store takes the step that the summed pushes call for.

    Each key has its own state and its own count: one of them sits out a round.
    """
    plan, shapes = StorePlan(context, optimizer=OPTIMIZERS[optimizer]), some_keys(context, (2, 3), (2, 3), (1,))
    keys = list(shapes)
    plan.init(shapes)
    for pushed in (keys, keys[1:], keys):
        plan.round(pushed)
    return plan.scenario()


@check("equivalence.step", "B1", ("sgd", "momentum", "adam"), sites, wants=(GRADIENTS,))
def step(context: CheckContext, optimizer: str, site: str) -> Scenario:
    """Gradients and weights are those of one device that has the whole batch.

    Plain SGD shows a wrong scale, which Adam hides. On an asynchronous store the workers take turns, and each one's
    step must be applied once, to the weights as they stand.
    """
    plan = TrainingPlan(context)
    return plan.scenario(optimizer, site=site, parameters=plan.varied_parameters(), also=["gradients"])


def _further_optimizers(context: CheckContext) -> tuple[str, ...]:
    always = ("nag", "adam-decay", "adamax", "ftml", "rmsprop", "adagrad")
    return (*always, "adamw") if context.offers("adamw") else always


@check("equivalence.optimizers", "B1", _further_optimizers)
def optimizers(context: CheckContext, optimizer: str) -> Scenario:
    """Each further optimizer follows its published rule.

    In `adam-decay` the weight decay joins the gradient, as in Adam and not as in AdamW.
    """
    return TrainingPlan(context).scenario(optimizer)


@check("equivalence.large", "B1 A4")
def large(context: CheckContext) -> Scenario:
    """A model that fills several buckets, with lengths that no replica count divides, takes the same steps."""
    plan = TrainingPlan(context)
    sizes = (3, 262_147, 1, 4099, 4099)
    parameters = [plan.parameter(f"p{index}", (size,)) for index, size in enumerate(sizes)]
    return plan.scenario("sgd", plan.train(2, size=1), parameters=parameters)


def _mixed_precision(context: CheckContext) -> tuple[str, ...]:
    offered = all(map(context.offers, ("bfloat16", "multi_precision", "accumulation")))
    return ("bfloat16",) if offered and context.replicas <= 2 else ()


def _accumulated_in_bfloat16(context: CheckContext, site: str, tuning: str = "") -> Scenario:
    """Each replica has a part of the vector, however they share the weights out. Weight decay shows a stray step."""
    plan = TrainingPlan(context)
    vector = plan.parameter("vector", (16,), targets=(8, 15))
    return plan.scenario(
        "momentum",
        plan.train(2, passes=2, size=1),
        site=site,
        parameters=[vector, *plan.coarse_parameters()],
        dtype="bfloat16",
        multi_precision=True,
        tuning=tuning,
    )


def _tunings(context: CheckContext) -> Sequence[str]:
    return () if splits_a_network(context) else context.offer.tunings


def _tuned_runs(context: CheckContext) -> tuple[str, ...]:
    return ("", "accumulated", "clipped", *_mixed_precision(context))


@check("equivalence.tunings", "B1 B3 B4", _tunings, _tuned_runs)
def tunings(context: CheckContext, tuning: str, variant: str) -> Scenario:
    """Options for speed or memory change no result.

    The driver names them: bucket sizes, overlap, views of gradients and the like. `bfloat16` accumulates, with master
    weights.
    """
    if variant == "bfloat16":
        return _accumulated_in_bfloat16(context, on_worker(context), tuning)
    plan = TrainingPlan(context)
    train = plan.train(2, passes=4) if variant == "accumulated" else plan.train()  # with passes between first and last
    parameters = plan.varied_parameters()
    if variant == "clipped":
        return plan.scenario(
            "sgd", train, site=on_worker(context), parameters=parameters, tuning=tuning, clip_norm=24.0
        )
    return plan.scenario(
        "momentum", train, site=on_worker(context), parameters=parameters, tuning=tuning, also=["gradients"]
    )


@check("equivalence.weighting", "B2", where(lambda context: context.replicas > 1, "uneven", "empty"))
def weighting(context: CheckContext, variant: str) -> Scenario:
    """Every sample has the same weight, however the batch is divided.

    One replica has more samples than the others, or none. Which one it is changes from step to step.
    """
    require(context.offer.conventions.weighting == "sample", "the target declares that it weighs batches, not samples")
    require(not context.offer.asynchronous, "an asynchronous store has no global batch")
    plan = TrainingPlan(context)
    windows = tuple((plan.odd_pass(replica, size=0 if variant == "empty" else 6),) for replica in (-1, 0, 1))
    return plan.scenario("sgd", ops.Train(windows), site=on_worker(context), also=["gradients"])


@check("equivalence.accumulation", "B3", lambda context: ("2", "3", "short", *_mixed_precision(context)), sites)
def accumulation(context: CheckContext, variant: str, site: str) -> Scenario:
    """A batch split into micro-batches gives the same update, and only one.

    Windows follow each other, so a gradient left over from one shows in the next. `short` ends on a shorter window.
    In `bfloat16`, with master weights, the sum is often kept in a buffer of its own.
    """
    if variant == "bfloat16":
        return _accumulated_in_bfloat16(context, site)
    plan = TrainingPlan(context)
    windows = (plan.window(3), plan.window(3), plan.window(2)) if variant == "short" else ()
    train = ops.Train(windows) if windows else plan.train(passes=int(variant))
    return plan.scenario("momentum", train, site=site, also=["gradients"])


def _clippings(context: CheckContext) -> tuple[str, ...]:
    choices = ["global", "accumulated"]
    if context.replicas > 1:
        choices += ["local-only"]
    if context.layout.devices <= 2:
        choices += ["tied", "bfloat16"]
    return tuple(choices)


@check("equivalence.clipping", "B4", _clippings, sites)
def clipping(context: CheckContext, variant: str, site: str) -> Scenario:
    """Clipping acts once, on the reduced gradient, with a norm that counts each element once.

    The global norm is several times the limit. In `local-only` it is below the limit, while two replicas have large
    gradients that cancel. A `tied` weight counts once. `bfloat16` needs no loss scale, and so often takes a path of
    its own.
    """
    plan = TrainingPlan(context)
    if variant == "bfloat16":
        train, parameters = plan.train(1, size=1), plan.coarse_parameters()
        return plan.scenario("sgd", train, site=site, parameters=parameters, clip_norm=2.0, dtype=variant)
    unit_norm = math.sqrt(sum(math.prod(each.start.shape) for each in plan.parameters()))
    if variant != "local-only":
        train = plan.train(passes=2 if variant == "accumulated" else 1)
        parameters = plan.tied_parameters() if variant == "tied" else ()
        return plan.scenario("sgd", train, site=site, parameters=parameters, clip_norm=round(4 * unit_norm))
    scales = [8.0, -8.0, *[1.0] * (context.replicas - 2)]
    windows = tuple((tuple(plan.batch(scale=scale) for scale in scales),) for _ in range(3))
    return plan.scenario("sgd", ops.Train(windows), site=site, clip_norm=round(64 * unit_norm))


def _idlers(context: CheckContext) -> tuple[str, ...]:
    always = ("everywhere", "one-pass")
    return (*always, "one-replica", "each-its-own") if context.replicas > 1 else always


@check("equivalence.unused", "B5", _idlers)
def unused(context: CheckContext, variant: str) -> Scenario:
    """A parameter that a step leaves out is treated as on one device.

    It is left out of the second step: on all replicas, in one of two micro-batches, or on one replica. In
    `each-its-own` the replicas leave out different parameters of one size, so that mismatched collectives still fit.
    Momentum and weight decay are on, so a zero gradient differs from none.
    """
    require(not context.offer.asynchronous, "an asynchronous worker need not fetch a parameter that it did not use")
    plan, idle = TrainingPlan(context), ("second",)
    odd = {
        "everywhere": (plan.one_pass(unused=idle),),
        "one-pass": (plan.one_pass(unused=("first",)), plan.one_pass(unused=idle)),
        "one-replica": (plan.odd_pass(-1, unused=idle),),
        "each-its-own": (tuple(plan.batch(unused=idle if n % 2 else ("first",)) for n in range(context.replicas)),),
    }[variant]
    train = ops.Train((plan.window(len(odd)), odd, plan.window(len(odd))))
    return plan.scenario("momentum", train, site=on_worker(context))


@check("equivalence.special", "B5", ("frozen", "tied"), sites)
def special(context: CheckContext, role: str, site: str) -> Scenario:
    """A frozen parameter never moves, and a tied one takes one step with both its gradients."""
    plan = TrainingPlan(context)
    first, *rest = plan.parameters()
    frozen = (first, plan.parameter("fixed", (3, 5), role="frozen"), *rest)
    return plan.scenario("momentum", parameters=plan.tied_parameters() if role == "tied" else frozen, site=site)


@check("equivalence.sparse", "A2 B1")
def sparse(context: CheckContext) -> Scenario:
    """A table with row-sparse gradients is trained at the scale of its dense neighbours."""
    plan = TrainingPlan(context)
    return plan.scenario(
        "sgd", parameters=[plan.parameter("table", (9, 3), role="sparse"), plan.parameter("bias", (3,))]
    )


@check("equivalence.dtypes", "A3 B1", ("float16", "bfloat16", "float64"))
def dtypes(context: CheckContext, dtype: DType) -> Scenario:
    """A step is right in every dtype."""
    if dtype != "float64" and context.offer.conventions.averaging != "once":
        require_few_replicas(context)
    plan = TrainingPlan(context)
    parameters = [ops.Parameter(name, ArraySpec((3, 5)), targets=(1, 3)) for name in ("first", "second")]
    coarse = dtype != "float64" and context.replicas > _MOST_16_BIT_REPLICAS
    train = plan.exact_train(1) if coarse else plan.train(1, size=1)
    return plan.scenario("sgd", train, parameters=parameters, dtype=dtype)


@check("equivalence.master_weights", "A3 F2", sites)
def master_weights(context: CheckContext, site: str) -> Scenario:
    """With `multi_precision`, steps too small for float16 still add up.

    Each step of one parameter is less than half a unit in its last place, so it moves only if a wider copy is kept.
    """
    require_few_replicas(context)
    plan = TrainingPlan(context)
    train, parameters = plan.train(3, size=1), plan.creeping_parameters()
    return plan.scenario("sgd", train, parameters=parameters, site=site, dtype="float16", multi_precision=True)


@check("equivalence.zero_gradient", "B1", ("adam", "adamax"))
def zero_gradient(context: CheckContext, optimizer: str) -> Scenario:
    """A weight whose gradient is exactly zero stays where it is, and stays a number."""
    plan = TrainingPlan(context)
    settled = ops.Parameter("settled", ArraySpec((3,), low=4, high=4), targets=(4, 4))
    return plan.scenario(optimizer, plan.train(1), parameters=[plan.parameter("first", (3,)), settled])


@check("equivalence.stock", "B1 B2 B3", stock_variants)
def stock(context: CheckContext, variant: str) -> Scenario:
    """The framework's own models, with their own losses, get the gradient of the whole batch.

    What is expected comes from a plain float64 loop in the target's interpreter. The bound is measured, not derived, so
    this is weaker evidence than the other checks give.
    """
    return stock_scenario(context, variant, "gradients")


@check("equivalence.epochs", "B3 D1")
def epochs(context: CheckContext) -> Scenario:
    """In the framework's own loop, the short window at the end of an epoch is an update like any other.

    An epoch has five batches, and a window two. There are two epochs, so that what the first leaves behind shows.
    """
    fit = ops.Fit(5 * 2 * context.replicas, 2, epochs=2, accumulation=2, judged="updates")
    return TrainingPlan(context).scenario("sgd", fit, site=on_worker(context))
