"""What is left unset means the same on any number of devices."""

from kvproof.checks.check import CheckContext, check
from kvproof.checks.training_plan import TrainingPlan
from kvproof.guest.protocol.operations import ArraySpec, Optimizer
from kvproof.guest.protocol.scenarios import Scenario, SettingScenario
from kvproof.guest.protocol.training_scenario import Parameter, Train

_MOST_UPDATES = 6  # each widens the rounding bound, and on an asynchronous store each rank's push is one


def _settings(context: CheckContext) -> tuple[str, ...]:
    return () if "setting" in context.offer.lasting_lacks else tuple(context.offer.settings) or ("",)


@check("defaults.settings", "F1", _settings)
def settings(context: CheckContext, name: str) -> Scenario:
    """A setting that is left unset has the value that it has on the single-device path.

    The driver names the settings, and measures one by its effect where it can.
    """
    return SettingScenario(name)


@check("defaults.optimizer", "F1", lambda context: tuple(context.offer.optimizer_defaults))
def optimizer(context: CheckContext, name: str) -> Scenario:
    """An optimizer that is given only a learning rate follows its documented defaults, wherever it runs.

    The gradient's size changes from step to step, so that the decay rates show. Adam's first is as small as its
    epsilon.
    """
    plan = TrainingPlan(context)
    steps = max(1, _MOST_UPDATES // context.ranks) if context.offer.asynchronous else _MOST_UPDATES
    scales = (2.0**-26 if name == "adam" else 1.0, 4.0, 1.0)[:steps]
    train = Train(tuple(plan.window(scale=scale) for scale in scales))
    rule = Optimizer(name, {"learning_rate": 0.5})  # type: ignore[arg-type]
    return plan.scenario(rule, train, parameters=[Parameter("first", ArraySpec((3, 5)))])
