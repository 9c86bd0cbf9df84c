"""Writes scenarios for a framework's own models, whose losses and wrappers the small model does not reach."""

import random
from typing import Literal

from kvproof.checks.check import CheckContext
from kvproof.guest.protocol.scenarios import Row, StockModel, StockScenario

_LENGTH = 12
_VOCABULARY = 32
_ROWS = 2  # in each batch
_SPANS = (_LENGTH - 1, 2, _LENGTH // 2)  # how many tokens the rows of one batch, and of the next, are asked for

_ANSWERING = ("completion", "preference", "rewarded")  # models whose rows are a prompt and an answer
_PASSES = {"": 1, "-accumulated": 3, "-balanced": 2}  # their variants, by what follows the architecture's name

Batches = tuple[tuple[Row, ...], ...]  # one micro-batch: the rows of each replica


def _answering_variants(context: CheckContext) -> dict[str, tuple[str, str]]:
    """Map each variant to its architecture and its ending."""
    names = [name for name, model in context.offer.architectures.items() if model in _ANSWERING]
    return {name + ending: (name, ending) for name in names for ending in _PASSES}


def stock_variants(context: CheckContext) -> tuple[str, ...]:
    """An axis. A causal model counts tokens, and its batches hold unequal numbers of them.

    `causal` masks the start of each row, as a prompt is masked. `causal-padded`, and each further causal architecture,
    pads its end instead. The first token is then a label that nothing predicts, and it must not be counted.

    An architecture that answers prompts has three variants. With one micro-batch on one replica nothing is split, so
    that cell shows that the plain loop has the framework's loss. `-accumulated` has several. In `-balanced` every batch
    holds as many tokens as the next, so a wrong scale shows even where a wrong weighting is a known failure.
    """
    classifier = [] if "stock_classifier" in context.offer.lacks else ["classifier", "classifier-accumulated"]
    causal = ["causal-accumulated", "causal-padded"]
    if context.replicas > 1:
        causal.insert(0, "causal")
    return tuple(dict.fromkeys((*classifier, *causal, *context.offer.architectures, *_answering_variants(context))))


def _tokens(rng: random.Random, count: int) -> tuple[int, ...]:
    return tuple(rng.randrange(1, _VOCABULARY) for _ in range(count))


def _answers(rng: random.Random, model: StockModel, index: int, replicas: int, *, balanced: bool) -> Batches:
    """Return micro-batch number `index`. No batch has two answers of one length, so each needs padding."""
    shared_prompt = _tokens(rng, 2 + index)

    def row(length: int) -> Row:
        prompt = shared_prompt if model == "rewarded" else _tokens(rng, rng.randrange(2, 6))
        rejected = _tokens(rng, rng.randrange(1, _LENGTH)) if model == "preference" else ()
        # Longer answers earn more. Otherwise the tokens' advantages could cancel, and leave a loss of mere rounding.
        reward = length + rng.randrange(4) / 4 if model == "rewarded" else 0.0
        tokens = prompt + _tokens(rng, length)
        return Row(tokens, first=len(prompt), end=len(tokens), rejected=rejected, reward=reward)

    def batch(replica: int) -> tuple[Row, ...]:
        short = 1 + (index + replica) % 3
        long = _LENGTH - short if balanced else 6 + 3 * (index + replica % 4)
        return row(short), row(long), row(4)

    return tuple(map(batch, range(replicas)))


def stock_scenario(context: CheckContext, variant: str, observe: Literal["gradients", "loss"]) -> StockScenario:
    rng = random.Random(context.seed)
    if variant in (answering := _answering_variants(context)):
        architecture, ending = answering[variant]
        model, balanced = context.offer.architectures[architecture], ending == "-balanced"
        rows = tuple(_answers(rng, model, at, context.replicas, balanced=balanced) for at in range(_PASSES[ending]))
        return StockScenario(model, rows, context.seed, _VOCABULARY, (observe,), architecture)

    architecture = variant if variant in context.offer.architectures else ""
    model = context.offer.architectures.get(variant, "causal" if variant.startswith("causal") else "classifier")
    padded = bool(architecture) or variant == "causal-padded"
    passes = 2 if padded else 3 if variant.endswith("accumulated") else 1

    def row(number: int) -> Row:
        tokens = _tokens(rng, _LENGTH)
        if model == "classifier":
            return Row(tokens, label=rng.randrange(2))
        span = _SPANS[number % len(_SPANS)]
        return Row(tokens, first=0, end=span + 1) if padded else Row(tokens, first=_LENGTH - span, end=_LENGTH)

    rows = tuple(
        tuple(tuple(row(index + replica) for _ in range(_ROWS)) for replica in range(context.replicas))
        for index in range(passes)
    )
    return StockScenario(model, rows, context.seed, _VOCABULARY, (observe,), architecture)
