"""Generates scenarios for a network: its layers, its loss, and the options that each check takes alone."""

from dataclasses import replace

from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.generation import choices
from kvproof.checks.network_plan import NetworkPlan
from kvproof.checks.training_plan import OPTIMIZERS, with_any_schedule
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.scenarios import Scenario

_FORMS = {"gain": "network", "mlp": "network", "experts": "experts", "norm": "rms_norm", "counter": "counter"}
_FORMS["layer_norm"] = "layer_norm"
_LOSSES = ("mse", "huber", "cross_entropy", "log_softmax")
_OPTIMIZERS = ("sgd", "momentum", "nag", "adam", "adamw")


def _operations(draw: st.DrawFn, plan: NetworkPlan) -> list[ops.TrainingOperation]:
    """Return one stretch of training, or two with a checkpoint between them."""
    passes = choices.rarely(draw, 1, (2, 3) if plan.context.offers("accumulation") else ())
    size = draw(st.integers(1, 2))
    found: list[ops.TrainingOperation] = [plan.train(draw(st.integers(1, 3)), passes=passes, size=size)]
    if choices.uses(draw, plan.context, "load"):
        found.append(ops.Save("a"))
        if draw(st.booleans()):
            found.append(ops.Restart("a"))
        found.append(plan.train(2, passes=passes, size=size))
    return found


@st.composite
def network_scenario(draw: st.DrawFn, context: CheckContext) -> Scenario:
    plan, layout = NetworkPlan(context), context.layout
    forms = st.sampled_from([form for form, feature in _FORMS.items() if context.offers(feature)])
    plan.forms = draw(st.lists(forms, min_size=1, max_size=6).filter(lambda drawn: drawn.count("mlp") <= 2))
    plan.forms += ["gain"] * (2 * layout.pipeline - 2 - len(plan.forms))
    sizes = {name: size + draw(st.integers(0, 2)) for name, size in vars(plan.sizes).items()}
    plan.sizes = replace(plan.sizes, **sizes).multiples_of(layout.tensor * layout.expert)
    names = [each.name for each in plan.model(tied=False, frozen=())[1][:-1] if each.role == "dense"]
    tied, frozen = choices.uses(draw, context, "tied"), draw(st.sets(st.sampled_from(names), max_size=3))
    name = draw(st.sampled_from([name for name in _OPTIMIZERS if context.offers(OPTIMIZERS[name].name)]))
    loss = choices.rarely(draw, "linear", _LOSSES if context.offers("losses") else ())
    by_sample = context.offer.conventions.weighting == "sample"
    scenario = plan.network(
        with_any_schedule(context, name) if draw(choices.SOMETIMES) else name,
        *_operations(draw, plan),
        tied=tied,
        frozen=frozen - {names[0]} if choices.uses(draw, context, "frozen") else (),
        loss=loss,
        ignores=draw(st.booleans()) and loss == "cross_entropy" and by_sample,
        routes=1 + draw(choices.REPLICA) % plan.sizes.experts,
        padding=draw(choices.REPLICA) % plan.sizes.vocabulary if choices.uses(draw, context, "padding_token") else None,
        evaluates=choices.uses(draw, context, "evaluation_pass"),
        tuning=choices.tuning(draw, context),
        distinct_starts=choices.uses(draw, context, "common_start"),
    )
    return plan.clipped(scenario) if choices.uses(draw, context, "clip_norm") else scenario
