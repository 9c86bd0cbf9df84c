"""How many updates are taken and counted, and where the schedule stands."""

from typing import Any

from kvproof.checks.check import CheckContext, check, require
from kvproof.checks.evidence import UPDATE_COUNTS
from kvproof.checks.training_plan import TrainingPlan, on_worker, scheduled, sites, with_any_schedule
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.scenarios import Scenario


@check("counts.updates", "D1", ("adam", "adamax", "ftml"), sites, wants=(UPDATE_COUNTS,))
def updates(context: CheckContext, optimizer: str, site: str) -> Scenario:
    """One step counts as one update, whatever the device count.

    These optimizers correct their moments by the count, so a wrong count shows in the weights, even where the counters
    cannot be read. On an asynchronous store each worker's push is one update.
    """
    plan = TrainingPlan(context)
    return plan.scenario(optimizer, plan.train(4), site=site, also=["counts"])


@check("counts.schedule", "D2", ("factor", "linear"), sites)
def schedule(context: CheckContext, form: str, site: str) -> Scenario:
    """Update number k uses the schedule's learning rate number k.

    The learning rate differs at every step, and plain SGD shows it in the weights.
    """
    plan = TrainingPlan(context)
    return plan.scenario(scheduled("sgd", form), plan.train(4), site=site)


@check("counts.accumulation", "D1 D2 B3", sites, wants=(UPDATE_COUNTS,))
def accumulation(context: CheckContext, site: str) -> Scenario:
    """Counters and schedules advance once for each window, not for each micro-batch."""
    plan = TrainingPlan(context)
    return plan.scenario(with_any_schedule(context, "adam"), plan.train(passes=3), site=site, also=["counts"])


def _skips(context: CheckContext) -> tuple[str, ...]:
    always = ("last-replica", "first-step", "accumulated", "clipped")
    few = ("nan", "bfloat16") if context.layout.devices <= 2 else ()
    scales = context.replicas <= 2 and all(map(context.offers, ("float16", "multi_precision", "skip_nonfinite")))
    return (*always, *few, "float16") if scales else (*always, *few)


@check("counts.skips", "D3", _skips, sites)
def skips(context: CheckContext, variant: str, site: str) -> Scenario:
    """A gradient that is not finite on one replica makes all of them skip the step, and leaves no trace.

    One element is infinite, or NaN. Weights, moments, counts and the schedule must stand still, and a clean step
    follows. `float16` has master weights, and is where a trainer scales its loss.
    """
    plan = TrainingPlan(context)
    if variant in ("bfloat16", "float16"):
        scale = 2.0**-4 if variant == "float16" else 1.0  # so the clean step fits under a loss scale of 2 ** 16
        train = ops.Train(((plan.odd_pass(-1, poisoned="second"),), plan.window(scale=scale)))
        options: dict[str, Any] = {"skip_nonfinite": True, "dtype": variant, "multi_precision": variant == "float16"}
        return plan.scenario("sgd", train, site=site, parameters=plan.coarse_parameters(), **options)
    passes = 2 if variant == "accumulated" else 1
    replica = 0 if variant == "first-step" else -1
    odd = plan.odd_pass(replica, poisoned="second", poison="nan" if variant == "nan" else "inf")
    poisoned = (odd, *plan.window(passes - 1))
    windows = [plan.window(passes) for _ in range(2)]
    windows.insert(0 if variant == "first-step" else 1, poisoned)
    optimizer = with_any_schedule(context, "momentum" if variant == "clipped" else "adam")
    limit = 24.0 if variant == "clipped" else None
    return plan.scenario(optimizer, ops.Train(tuple(windows)), site=site, skip_nonfinite=True, clip_norm=limit)


@check("counts.epochs", "D1 D2")
def epochs(context: CheckContext) -> Scenario:
    """In the framework's own loop, the schedule moves once for each update, across the ends of epochs too."""
    require(context.offers("factor_schedule") or context.offers("linear_schedule"), "the driver offers no schedule")
    fit = ops.Fit(4 * 2 * context.replicas, 2, epochs=2, accumulation=2, judged="updates")
    return TrainingPlan(context).scenario(with_any_schedule(context, "sgd"), fit, site=on_worker(context))


@check("counts.short_window", "D1 C2", needs=(UPDATE_COUNTS,))
def short_window(context: CheckContext) -> Scenario:
    """The short window at the end of an epoch makes one update, which all replicas share.

    Its scale is not judged here, so a framework that fails `equivalence.epochs` is still held to this much. The
    weights must move, and only the trainer's counters can show that they moved once.
    """
    fit = ops.Fit(3 * 2 * context.replicas, 2, epochs=2, accumulation=2, judged="updates")
    return TrainingPlan(context).scenario("adam", fit, site=on_worker(context), observe=("counts", "state"))
