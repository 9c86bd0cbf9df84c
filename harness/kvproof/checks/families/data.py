"""Which samples the framework's own sampler deals out."""

from kvproof.checks.check import CheckContext, check
from kvproof.checks.training_plan import TrainingPlan, on_worker
from kvproof.guest.protocol.scenarios import Scenario
from kvproof.guest.protocol.training_scenario import Fit


def _fit(context: CheckContext, fit: Fit) -> Scenario:
    plan = TrainingPlan(context)
    return plan.scenario("sgd", fit, parameters=[plan.parameter("weight", (2,))], site=on_worker(context))


def _coverages(context: CheckContext) -> tuple[str, ...]:
    always = ("ordered", "shuffled", "drop-last")
    return (*always, "tiny") if context.replicas > 2 else always


@check("data.coverage", "H1", _coverages)
def coverage(context: CheckContext, variant: str) -> Scenario:
    """In each epoch the replicas together see every sample once, apart from declared padding or dropping.

    The data set is one sample longer than a whole number of steps. A `tiny` one has one sample, so that more
    padding is needed than it holds.
    """
    samples = 1 if variant == "tiny" else 3 * 2 * context.replicas + 1
    return _fit(context, Fit(samples, 2, epochs=2, shuffle=variant != "ordered", drop_last=variant == "drop-last"))


@check("data.order", "H2", ("ordered", "shuffled"))
def order(context: CheckContext, variant: str) -> Scenario:
    """Ordered data keeps its order, and shuffled data has a new order in each epoch."""
    return _fit(context, Fit(16 * context.replicas, 8, epochs=2, shuffle=variant == "shuffled", judged="order"))
