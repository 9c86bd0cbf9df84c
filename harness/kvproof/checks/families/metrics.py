"""What the framework reports of a run."""

from kvproof.checks.check import CheckContext, check
from kvproof.checks.evidence import LEARNING_RATES, LOSSES, NORMS
from kvproof.checks.stock_plan import stock_scenario, stock_variants
from kvproof.checks.training_plan import TrainingPlan, on_worker, scheduled, sites
from kvproof.guest.protocol.scenarios import Scenario
from kvproof.guest.protocol.training_scenario import Evaluate


@check("metrics.loss", "H3", ("", "accumulated"), needs=(LOSSES,))
def loss(context: CheckContext, accumulated: str) -> Scenario:
    """The reported loss is the mean over all replicas and micro-batches."""
    plan = TrainingPlan(context)
    train = plan.train(passes=2 if accumulated else 1)
    return plan.scenario("sgd", train, site=on_worker(context), observe=("weights", "loss"))


@check("metrics.stock_loss", "H3", stock_variants)
def stock_loss(context: CheckContext, variant: str) -> Scenario:
    """For the framework's own models too, the reported loss is that of the whole batch."""
    return stock_scenario(context, variant, "loss")


@check("metrics.norm", "H3 B4", sites, needs=(NORMS,))
def norm(context: CheckContext, site: str) -> Scenario:
    """The reported gradient norm is that of the mean gradient, before clipping."""
    return TrainingPlan(context).scenario("sgd", site=site, clip_norm=16.0, observe=("weights", "norm"))


@check("metrics.learning_rate", "H3 D2", sites, needs=(LEARNING_RATES,))
def learning_rate(context: CheckContext, site: str) -> Scenario:
    """The reported learning rate is the one that the last update used."""
    form = "factor" if context.offers("factor_schedule") else "linear"
    return TrainingPlan(context).scenario(scheduled("sgd", form), site=site, observe=("weights", "learning_rate"))


@check("metrics.evaluation", "H3 H1", ("", "one-by-one"), needs=(LOSSES,))
def evaluation(context: CheckContext, one_by_one: str) -> Scenario:
    """An evaluation counts every sample once, and not those that pad the last batch.

    With batches of one sample, no batch holds both a real sample and padding.
    """
    plan, size = TrainingPlan(context), 1 if one_by_one else 2
    return plan.scenario("sgd", plan.train(1), Evaluate(2 * size * context.replicas + 1, size), site=on_worker(context))
