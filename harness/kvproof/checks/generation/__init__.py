"""Hypothesis strategies for scenarios that are legal on a target. Importing this package needs Hypothesis.

Every choice is drawn so that its simplest value leaves a feature out, and no draw depends on the size of the world.
A failure therefore shrinks to the features, and the replicas, that it needs.
"""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.generation.network import network_scenario
from kvproof.checks.generation.store import store_scenario
from kvproof.checks.generation.training import epoch_scenario, training_scenario
from kvproof.guest.protocol.scenarios import Scenario
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play

__all__ = ["kinds_of", "plays"]

# The id under which a scenario is reported -> the feature that it needs, and its strategy
_KINDS: dict[str, tuple[str, Callable[[CheckContext], st.SearchStrategy[Scenario]]]] = {
    "explore.training": ("trainer", training_scenario),
    "explore.network": ("network", network_scenario),
    "explore.store": ("store", store_scenario),
    "explore.epochs": ("fit", epoch_scenario),
}


def kinds_of(offer: Capabilities) -> list[str]:
    return [
        kind
        for kind, (feature, _) in _KINDS.items()
        if feature in offer.features
        and (feature not in ("trainer", "fit") or "separate_parameters" in offer.features)
        and not (offer.asynchronous and feature in ("fit", "network"))
    ]


@st.composite
def plays(draw: st.DrawFn, kind: str, contexts: Sequence[CheckContext]) -> Play:
    """Draw a scenario of one kind, on one of these contexts. The first context counts as the simplest."""
    context = draw(st.sampled_from(contexts))
    return context.play(draw(_KINDS[kind][1](context)))
