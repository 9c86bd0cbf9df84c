"""Training a network, whose layers may be split or spread over stages, against the oracle's run on one device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvproof.checks.check import CheckContext, check, where
from kvproof.checks.evidence import GRADIENTS
from kvproof.checks.network_plan import NetworkPlan, splits_a_network
from kvproof.checks.training_plan import with_any_schedule
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.scenarios import Scenario
from kvproof.model.scenario import Play

_MOST_SOURCE_DEVICES = 8


def _offered(**choices: str) -> Callable[[CheckContext], list[str]]:
    """Return an axis of those choices whose feature is offered, on a target that takes networks."""
    return lambda context: [
        choice.replace("_", "-")
        for choice, feature in choices.items()
        if context.offers("network") and context.offers(feature)
    ]


def _adaptive(context: CheckContext) -> str:
    return next(filter(context.offers, ("adamw", "adam")), "momentum")


_STEPS = _offered(momentum="sgd", adaptive="adam", norm="rms_norm", layer_norm="layer_norm")


@check("network.step", "B1 C2", _STEPS, wants=(GRADIENTS,))
def step(context: CheckContext, variant: str) -> Scenario:
    """Each layer's gradient and weights are those of one device that holds the whole network.

    The devices' parts must cover each array, and agree where they overlap. A weight with no gradient fails. `adaptive`
    takes AdamW, or Adam, and compares its state too. In `norm` the gains belong to RMS norms, and in `layer-norm` to
    norms with a bias.
    """
    plan = NetworkPlan(context)
    if variant in ("norm", "layer-norm"):
        plan.forms[0] = plan.forms[-1] = variant.replace("-", "_")
    if variant == "adaptive":
        optimizer = with_any_schedule(context, _adaptive(context))
        return plan.network(optimizer, plan.train(3, size=1), also=["gradients", "state", "counts"])
    return plan.network("momentum", plan.train(3))


@check("network.accumulation", "B3", _offered(even="accumulation", short="accumulation"))
def accumulation(context: CheckContext, variant: str) -> Scenario:
    """Every micro-batch counts once, also where a pipeline's schedule runs several times to an update."""
    plan = NetworkPlan(context)
    passes = (2, 2) if variant == "even" else (3, 1)
    if context.offer.conventions.short_window == "full-length":
        passes = (passes[0],) * 2
    return plan.network("momentum", ops.Train(tuple(plan.window(count, size=1) for count in passes)))


@check("network.clipping", "B4 H3", _offered(untied="clip_norm", tied="tied"))
def clipping(context: CheckContext, variant: str) -> Scenario:
    """The clipped norm spans all stages and shards, and counts once what several devices hold."""
    plan = NetworkPlan(context)
    return plan.clipped(plan.network("sgd", tied=variant == "tied", also=["gradients", "norm"]))


_SPECIAL = _offered(
    tied="tied",
    frozen_gain="frozen",
    frozen_linear="frozen",
    frozen_start="frozen",
    counter="counter",
    padding="padding_token",
)
_FROZEN = {
    "frozen-gain": ("1.gain", "4.gain"),
    "frozen-linear": ("2.mlp.column", "2.mlp.row_bias", "3.experts"),
    "frozen-start": ("0.embedding", "2.mlp.row", "2.mlp.column_bias"),
}


@check("network.special", "B5", _SPECIAL)
def special(context: CheckContext, variant: str) -> Scenario:
    """Splitting a network leaves frozen weights frozen, a tied head tied, and buffers to the training samples.

    A `counter` is a buffer that adds up the samples that pass in training, as a batch norm's statistics do. With
    `padding`, one token's row of the embedding stays as it is.
    """
    plan = NetworkPlan(context)
    if variant == "counter":
        plan.forms = ["counter", *plan.forms, "counter"]
    if variant == "padding":  # a row of the last shard, in so many texts that some have it
        return plan.network("momentum", plan.train(2, size=4), padding=plan.sizes.vocabulary - 2)
    return plan.network(tied=variant == "tied", frozen=_FROZEN.get(variant, ()))


_LOSSES = _offered(mse="losses", huber="losses", cross_entropy="losses", ignored="losses", log_softmax="losses")


@check("network.losses", "B1 B2 H3", _LOSSES)
def losses(context: CheckContext, variant: str) -> Scenario:
    """The framework's own losses give the mean over all positions, however batch and vocabulary are split.

    In `ignored` each text has another number of labels that cross-entropy leaves out.
    """
    plan, ignores = NetworkPlan(context), variant == "ignored"
    loss = "cross_entropy" if ignores else variant.replace("-", "_")
    return plan.network("sgd", plan.train(2), loss=loss, ignores=ignores, also=["gradients", "loss"])


@check("network.evaluation", "B3", _offered(single="evaluation_pass", accumulated="evaluation_pass"))
def evaluation(context: CheckContext, variant: str) -> Scenario:
    """An evaluation between a backward pass and the update leaves the gradients as they are."""
    plan = NetworkPlan(context)
    return plan.network("sgd", plan.train(2, passes=1 if variant == "single" else 2, size=1), evaluates=True)


def _routings(context: CheckContext) -> Sequence[str]:
    return ("all", "one") if context.offers("network") and context.layout.expert > 1 else ()


@check("network.experts", "B1 B2", _routings)
def experts(context: CheckContext, routed: str) -> Scenario:
    """An expert gets the gradient of its own tokens, at the scale of the other weights.

    Tokens go to `all` the experts, or to `one`, so that the other devices get none.
    """
    plan = NetworkPlan(context)
    plan.forms[3] = "experts"
    return plan.network(routes=plan.sizes.experts if routed == "all" else 1)


def _uneven_sizes(context: CheckContext) -> Sequence[str]:
    layout = context.layout
    if not context.offers("network"):
        return ()
    if layout.tensor > 1:
        return ("vocabulary", "width", "hidden", "length")
    return ("experts",) if layout.expert > 1 else ("width",) if layout.shard > 1 else ()


@check("network.uneven", "B1 F2", _uneven_sizes)
def uneven(context: CheckContext, size: str) -> list[Play]:
    """A size that the devices do not divide gives the right step, or an error before any step.

    The same network with even sizes goes first, and must work.
    """
    plan = NetworkPlan(context)
    even = plan.network("sgd", plan.train(1, size=1))
    plan.sizes = replace(plan.sizes, **{size: getattr(plan.sizes, size) + 1})
    return [context.play(even), context.play(plan.network(refusable=True))]


def _tunings(context: CheckContext) -> Sequence[str]:
    gathers = context.offers("network") and context.layout.shard > 1
    return context.offer.tunings if gathers or splits_a_network(context) else ()


def _tuned(context: CheckContext) -> Sequence[str]:
    if not splits_a_network(context):
        return ["plain"]
    shared = {"shared": "shared_weights"} if context.layout.devices <= 2 else {}
    return _offered(plain="sgd", accumulated="accumulation", tied="tied", **shared)(context)


@check("network.tunings", "B1 B3 B4 B5", _tunings, _tuned)
def tunings(context: CheckContext, tuning: str, variant: str) -> Scenario:
    """A pipeline's schedule, and other options for speed or memory, change no result.

    Where layers are split, this takes the place of `equivalence.tunings`. Where weights are only sharded it adds
    `plain`, since a network's backward pass needs them again. `accumulated` clips too. In `shared`, two layers in a row
    use one weight.
    """
    plan = NetworkPlan(context)
    if variant == "shared":
        plan.forms[2:4] = "gain", "again"
    train = (
        plan.train(2, passes=2, size=1)
        if variant == "accumulated"
        else plan.train(3 if variant == "plain" else 2, size=1)
    )
    scenario = plan.network("momentum", train, tied=variant == "tied", tuning=tuning)
    return plan.clipped(scenario) if variant == "accumulated" and context.offers("clip_norm") else scenario


@check("network.resume", "G1", where(lambda context: context.offers("network") and context.offers("load")))
def resume(context: CheckContext, _: str) -> Scenario:
    """A new trainer that loads a split network's checkpoint takes the steps that the old one would have taken.

    The head is tied, where the target allows that.
    """
    plan = NetworkPlan(context)
    legs = (plan.train(1, size=1), ops.Save("a"), ops.Restart("a"), plan.train(2, size=1))
    return plan.network(with_any_schedule(context, _adaptive(context)), *legs, tied=context.offers("tied"))


def _source(context: CheckContext, kvstore: str) -> CheckContext | None:
    counts = (context.devices, *range(2, _MOST_SOURCE_DEVICES + 1))
    offer = context.offer.of(kvstore)
    return replace(context, offer=offer, workers=context.workers if offer.distributed else 1).resized(counts)


def _sources(context: CheckContext) -> Sequence[str]:
    return [name for name in context.offer.loads if context.offers("network") and _source(context, name)]


@check("network.other_layout", "G1", _sources)
def other_layout(context: CheckContext, kvstore: str) -> list[Play]:
    """A checkpoint that another layout saved brings every weight and all optimizer state to the right device.

    The variant is the kvstore that saves it, on as many devices if they form its layout.
    """
    source = _source(context, kvstore)
    assert source is not None
    saver, loader = NetworkPlan(source), NetworkPlan(context)
    spread = source.layout.tensor * source.layout.expert
    saver.sizes = loader.sizes = loader.sizes.multiples_of(
        math.lcm(spread, context.layout.tensor * context.layout.expert)
    )
    forms = max(saver.forms, loader.forms, key=len)
    saver.forms = loader.forms = (
        forms
        if source.offers("experts") == context.offers("experts")
        else ["gain" if form == "experts" else form for form in forms]
    )
    optimizer = _adaptive(context)
    saved = saver.network(optimizer, saver.train(2, size=1), ops.Save("a"))
    loaded = loader.network(optimizer, ops.Restart("a"), loader.train(2, size=1))
    return [replace(source.play(saved), kvstore=kvstore), context.play(loaded)]
