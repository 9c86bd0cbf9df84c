"""Writes scenarios for a framework's own models, whose losses and wrappers the small model does not reach."""

import random
from typing import Literal

from kvproof.checks.check import CheckContext
from kvproof.guest.protocol.scenarios import Row, StockScenario

_LENGTH = 12
_VOCABULARY = 32
_ROWS = 2  # in each batch
_SPANS = (_LENGTH - 1, 2, _LENGTH // 2)  # how many tokens the rows of one batch, and of the next, are asked for


def stock_variants(context: CheckContext) -> tuple[str, ...]:
    """An axis. A causal model counts tokens, and its batches hold unequal numbers of them.

    `causal` masks the start of each row, as a prompt is masked. `causal-padded`, and each further architecture of the
    driver's, pads its end instead. The first token is then a label that nothing predicts, and it must not be counted.
    """
    causal = ["causal-accumulated", "causal-padded"]
    if context.replicas > 1:
        causal.insert(0, "causal")
    return ("classifier", "classifier-accumulated", *causal, *context.offer.architectures)


def stock_scenario(context: CheckContext, variant: str, observe: Literal["gradients", "loss"]) -> StockScenario:
    rng = random.Random(context.seed)
    architecture = variant if variant in context.offer.architectures else ""
    model = context.offer.architectures.get(variant, "causal" if variant.startswith("causal") else "classifier")
    padded = bool(architecture) or variant == "causal-padded"
    passes = 2 if padded else 3 if variant.endswith("accumulated") else 1

    def row(number: int) -> Row:
        tokens = tuple(rng.randrange(1, _VOCABULARY) for _ in range(_LENGTH))
        if model == "classifier":
            return Row(tokens, label=rng.randrange(2))
        span = _SPANS[number % len(_SPANS)]
        return Row(tokens, first=0, end=span + 1) if padded else Row(tokens, first=_LENGTH - span, end=_LENGTH)

    rows = tuple(
        tuple(tuple(row(index + replica) for _ in range(_ROWS)) for replica in range(context.replicas))
        for index in range(passes)
    )
    return StockScenario(model, rows, context.seed, _VOCABULARY, (observe,), architecture)
