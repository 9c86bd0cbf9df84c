"""Recognises a script that splits its model. Its ranks are no replicas, so none of the checks applies to it."""

from kvproof.guest.protocol.events import Forward
from kvproof.script.judges import replicas, rows
from kvproof.script.trial import Trial


def splits_its_model(trial: Trial) -> str:
    """Return what shows that the ranks hold different parts of the model, or nothing."""
    steps = [step for rank in trial.ranks for step in rank.steps]
    if any(step.computes_on_shards for step in steps):
        return "a layer computes with a shard of its weight"
    if not trial.together:
        return ""
    firsts = trial.at(0)
    weights = [step.weights for step in firsts]
    apart = replicas.split(0, weights) is not None or not replicas.compared(weights)
    for whole in trial.baseline.steps[:1] if apart else ():
        if (held := max(step.elements for step in firsts)) < whole.elements:
            return f"no rank holds more than {held} of one device's {whole.elements} parameters"
        held = max(step.optimized_elements for step in firsts)
        if held < whole.optimized_elements and len({tuple(step.gradient) for step in firsts}) == 1:
            return (
                f"each rank's optimizer holds a flat shard: {held} of one device's {whole.optimized_elements} numbers"
            )
    if any(step.exchanges_activations for step in steps):
        if apart:
            return "the ranks hold different weights, and exchange activations in the forward pass"
        if all(rows.twins([step.rows for step in trial.at(index)]) for index in range(trial.together)):
            return "the ranks share each batch, and exchange activations in the forward pass"
    return ""


def first_call(trial: Trial) -> str:
    """Return the line at which the script first calls its model."""
    return next((call.site for call in trial.ranks[0].of(Forward) if call.training), "")
