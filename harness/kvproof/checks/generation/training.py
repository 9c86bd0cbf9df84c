"""Generates training scenarios: the features that each check takes alone, in combinations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.generation import choices
from kvproof.checks.training_plan import OPTIMIZERS, TrainingPlan, on_worker, scheduled, sites
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import Optimizer
from kvproof.guest.protocol.scenarios import Scenario

_MOMENTUM_RULES = ("sgd", "momentum", "nag")  # for the others, systems differ on where decay and limits enter


@dataclass(frozen=True)
class _Habits:
    """What holds for a whole scenario."""

    passes: int
    size: int
    oddities: Sequence[str]
    events: Sequence[str]


def _offered(context: CheckContext, features: dict[str, str]) -> list[str]:
    return [name for name, feature in features.items() if context.offers(feature) and not context.offer.asynchronous]


def _optimizer(draw: st.DrawFn, context: CheckContext, name: str) -> Optimizer:
    form = choices.rarely(draw, "", _offered(context, {"factor": "factor_schedule", "linear": "linear_schedule"}))
    optimizer = scheduled(name, form) if form else OPTIMIZERS[name]
    if choices.uses(draw, context, "clip_gradient") and name in _MOMENTUM_RULES:
        return replace(optimizer, options=optimizer.options | {"clip_gradient": 14.0})
    return optimizer


def _parameters(draw: st.DrawFn, plan: TrainingPlan, *, lazy: bool) -> list[ops.Parameter]:
    """The first is an ordinary one."""
    context = plan.context
    kinds = ["dense", "dense", *filter(context.offers, ("frozen", "buffer", "tied", "multipliers"))]
    if lazy and context.offers("sparse"):
        kinds.append("sparse")
    first = plan.parameter("p0", choices.shape(draw))
    found = [first]
    for kind, shape in draw(st.lists(st.tuples(st.sampled_from(kinds), st.composite(choices.shape)()), max_size=3)):
        name = f"p{len(found)}"
        if kind == "tied":
            found.append(ops.Parameter(name, first.start, tied_to=first.name))
        elif kind == "multipliers":
            found.append(plan.parameter(name, shape, lr_mult=0.5, wd_mult=2.0))
        else:
            found.append(plan.parameter(name, (2 + shape[0] % 8, 2) if kind == "sparse" else shape, role=kind))
    return found


def _window(plan: TrainingPlan, habits: _Habits, oddity: str, replica: int, *, idle: str) -> ops.Window:
    """Return a window whose last micro-batch may be odd on one replica. `idle` is a parameter that can be left out."""
    batches = list(plan.one_pass(habits.size, unused=(idle,) if oddity == "unused-everywhere" else ()))
    odd = {
        "uneven": lambda: plan.batch(habits.size + 3),
        "empty": lambda: plan.batch(0 if len(batches) > 1 else habits.size),
        "unused": lambda: plan.batch(habits.size, unused=(idle,)),
        "poisoned": lambda: plan.batch(habits.size, poisoned="p0", poison="nan" if replica % 2 else "inf"),
    }
    if oddity in odd:
        batches[replica % len(batches)] = odd[oddity]()
    return (*plan.window(habits.passes - 1, habits.size), tuple(batches))


def _operations(
    draw: st.DrawFn, plan: TrainingPlan, habits: _Habits, parameters: Sequence[ops.Parameter], *, idle: str
) -> list[ops.TrainingOperation]:
    """Return stretches of training, each but the first after an event."""
    window = st.tuples(st.sampled_from(["", "", *habits.oddities]), choices.REPLICA)
    stretch = st.tuples(st.sampled_from(["", *habits.events]), st.lists(window, min_size=1, max_size=3), st.booleans())
    found: list[ops.TrainingOperation] = []
    for event, drawn, ends_short in draw(st.lists(stretch, min_size=1, max_size=3)):
        if event == "rate":
            found.append(ops.SetLearningRate(0.5 if len(found) % 2 else 0.0625))
        elif event == "assign":
            found.append(ops.SetWeights("p0", plan.parameter(f"at {len(found)}", parameters[0].start.shape).start))
        elif event:
            name = f"c{len(found)}"
            found.append(ops.Save(name))
            if event == "resume":
                found.append(ops.Restart(name))
        windows = [_window(plan, habits, oddity, replica, idle=idle) for oddity, replica in drawn]
        if ends_short and len(windows) > 1 and habits.passes > 1:
            windows[-1] = windows[-1][1:]
        found.append(ops.Train(tuple(windows)))
    return found


@st.composite
def training_scenario(draw: st.DrawFn, context: CheckContext) -> Scenario:
    plan, in_step = TrainingPlan(context), not context.offer.asynchronous
    name, dtype = choices.optimizer_name(draw, context), choices.dtype(draw, context)
    # An epsilon is lost in 16 bits, and float64 shows the guards that systems add to the adaptive rules unasked.
    name = name if dtype == "float32" or name in _MOMENTUM_RULES else "sgd"
    has_master = choices.uses(draw, context, "multi_precision") and dtype == "float16"
    optimizer = _optimizer(draw, context, name)
    parameters = _parameters(draw, plan, lazy=name in ("sgd", "momentum") and dtype == "float32")
    has_table = any(each.role == "sparse" for each in parameters)
    site = sites(context)[draw(st.integers(0, 1)) % len(sites(context))]
    site = "" if has_table else site  # where a row-sparse gradient can be applied is for the target to say
    idle = next((each.name for each in parameters[1:] if each.role == "dense" and not each.tied_to), "")
    clips = choices.uses(draw, context, "clip_norm") and in_step
    skips = choices.uses(draw, context, "skip_nonfinite") and in_step
    # A loss scaler, which skips and tunings may bring, can refuse float16 gradients that have no wider copy.
    may_scale = has_master or dtype != "float16"
    skips = skips and may_scale
    by_sample = context.offer.conventions.weighting == "sample"
    oddities = {"uneven": "uneven_batches"} | ({"empty": "empty_batches"} if by_sample else {})
    oddities |= {"unused": "unused", "unused-everywhere": "unused"} if idle else {}
    events = {"assign": "set_weights", "save": "save", "resume": "load"}
    habits = _Habits(
        passes=choices.rarely(draw, 1, (2, 3) if context.offers("accumulation") else ()),
        size=draw(st.integers(1, 3)),
        oddities=[*_offered(context, oddities), "poisoned"] if skips else _offered(context, oddities),
        events=_offered(context, events | ({} if optimizer.schedule else {"rate": "set_learning_rate"})),
    )
    tuning = choices.tuning(draw, context)
    elements = sum(math.prod(each.start.shape) for each in parameters)
    return plan.scenario(
        optimizer,
        *_operations(draw, plan, habits, parameters, idle=idle),
        site=site,
        parameters=parameters,
        also=["state"] if draw(choices.SOMETIMES) and not has_table else [],
        dtype=dtype,
        multi_precision=has_master,
        clip_norm=float(round(4 * math.sqrt(elements))) if clips else None,
        skip_nonfinite=skips,
        tuning=tuning if may_scale else "",
        distinct_starts=choices.uses(draw, context, "common_start"),
    )


@st.composite
def epoch_scenario(draw: st.DrawFn, context: CheckContext) -> Scenario:
    """A run through the target's own sampler and loop, over a data set of any length."""
    plan, size, steps = TrainingPlan(context), draw(st.integers(1, 3)), draw(st.integers(1, 5))
    fit = ops.Fit(
        samples=steps * size * context.replicas + draw(choices.REPLICA) % (size * context.replicas),
        batch_size=size,
        epochs=draw(st.integers(1, 2)),
        accumulation=choices.rarely(draw, 1, (2, 3) if context.offers("accumulation") else ()),
        shuffle=draw(choices.SOMETIMES),
        drop_last=draw(choices.SOMETIMES),
        judged="updates",
    )
    then = [ops.Evaluate(fit.samples, size)] if choices.uses(draw, context, "evaluate") else []
    return plan.scenario("sgd", fit, *then, parameters=[plan.parameter("weight", (2,))], site=on_worker(context))
