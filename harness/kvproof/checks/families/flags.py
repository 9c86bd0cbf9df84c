"""Explicit settings take effect where the work is done, or are refused."""

from dataclasses import replace

from kvproof.checks.check import SEVERAL_REPLICAS, CheckContext, check, where
from kvproof.checks.store_plan import StorePlan, some_keys
from kvproof.checks.training_plan import OPTIMIZERS, TrainingPlan, on_worker, sites
from kvproof.guest.protocol import store_scenario as store
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import Optimizer, Schedule
from kvproof.guest.protocol.scenarios import Scenario

_PLACED = ("placement", "weights")


@check("flags.update_on_kvstore", "F2", where(lambda context: context.replicas > 1, "true", "false"))
def update_on_kvstore(context: CheckContext, flag: str) -> Scenario:
    """Updates run where `update_on_kvstore` says.

    The evidence is what the trainer does, such as where the optimizer runs, as well as what it reports. An
    asynchronous store can only update on the store, and must refuse `False`.
    """
    plan = TrainingPlan(context)
    if flag == "false" and context.offer.asynchronous:
        return plan.scenario("sgd", site="on-worker", refused="an asynchronous store cannot update on the workers")
    return plan.scenario("sgd", plan.train(1), site="on-store" if flag == "true" else "on-worker", observe=_PLACED)


@check("flags.one_device_store", "F2", where(lambda context: context.replicas == 1))
def one_device_store(context: CheckContext, _: str) -> Scenario:
    """`update_on_kvstore=True` holds on one device too, where a trainer would otherwise make no store."""
    return TrainingPlan(context).scenario("momentum", site="on-store", observe=_PLACED)


@check("flags.learning_rate", "F2", sites)
def learning_rate(context: CheckContext, site: str) -> Scenario:
    """A learning rate that is set in mid-run is the one that the next step uses."""
    plan = TrainingPlan(context)
    return plan.scenario("sgd", plan.train(1), ops.SetLearningRate(0.5), plan.train(2), site=site)


@check("flags.multipliers", "F2", sites)
def multipliers(context: CheckContext, site: str) -> Scenario:
    """A parameter's own multiples of the learning rate and of the weight decay reach its updates."""
    plan = TrainingPlan(context)
    first, second, *rest = plan.parameters()
    parameters = [replace(first, lr_mult=0.5), replace(second, wd_mult=0.0), *rest]
    return plan.scenario("momentum", parameters=parameters, site=site)


@check("flags.batch_size", "F2", sites)
def batch_size(context: CheckContext, site: str) -> Scenario:
    """When the batch size changes, gradients are divided by the new one."""
    plan = TrainingPlan(context)
    return plan.scenario("sgd", ops.Train(tuple(plan.window(size=size) for size in (2, 4, 1))), site=site)


@check("flags.clip_gradient", "F2 B4", sites)
def clip_gradient(context: CheckContext, site: str) -> Scenario:
    """A limit on each element acts on the mean gradient.

    About half of the elements are beyond it.
    """
    optimizer = Optimizer("sgd", OPTIMIZERS["sgd"].options | {"clip_gradient": 14.0})
    return TrainingPlan(context).scenario(optimizer, site=site)


@check("flags.compression", "F2 A1", ("store", "trainer"))
def compression(context: CheckContext, through: str) -> Scenario:
    """With 2-bit compression, each sender sends the threshold or nothing, and keeps the rest for later rounds."""
    if through == "trainer":
        steps = TrainingPlan(context)
        return steps.scenario("sgd", steps.exact_train(3), compression=16.0, site=sites(context)[0])
    plan, keys = StorePlan(context), some_keys(context, (37,), (4, 4))
    plan.everyone(store.Compress(8.5))
    plan.init(keys)
    for _ in range(3):
        plan.round(list(keys), values=lambda _, key: plan.like(key, low=-12, high=12))
    return plan.scenario()


@check("flags.type_name", "F2", SEVERAL_REPLICAS)
def type_name(context: CheckContext, _: str) -> Scenario:
    """Where the case of a store type's name does not matter, capitals give the same store."""
    plan = TrainingPlan(context)
    return plan.scenario("sgd", plan.train(2), capitals=True)


@check("flags.reused_optimizer", "F2")
def reused_optimizer(context: CheckContext) -> Scenario:
    """An optimizer object that one trainer has used gives a second trainer the same steps."""
    plan = TrainingPlan(context)
    return plan.scenario("sgd", plan.train(1), ops.Restart(same_optimizer=True), plan.train(2), site=on_worker(context))


@check("flags.schedule_base", "F2 D2", ("optimizer", "schedule"))
def schedule_base(context: CheckContext, given_to: str) -> Scenario:
    """A base learning rate counts whether it is given to the optimizer or to the schedule. No default replaces it."""
    adam = OPTIMIZERS["adam"]
    if given_to == "optimizer":
        optimizer = replace(adam, schedule=Schedule("linear"))
    else:
        options = {name: value for name, value in adam.options.items() if name != "learning_rate"}
        optimizer = Optimizer("adam", options, Schedule("factor", base=0.5))
    return TrainingPlan(context).scenario(optimizer, site=on_worker(context))
