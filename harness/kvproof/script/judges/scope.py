"""Recognises a script that splits its model. Its ranks are no replicas, so none of the checks applies to it."""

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
    whole, held = trial.baseline.steps[0].elements if trial.baseline.steps else 0, max(step.elements for step in firsts)
    if apart and held < whole:
        return f"no rank holds more than {held} of one device's {whole} parameters"
    if any(step.exchanges_activations for step in steps):
        if apart:
            return "the ranks hold different weights, and exchange activations in the forward pass"
        if all(rows.twins([step.rows for step in trial.at(index)]) for index in range(trial.together)):
            return "the ranks share each batch, and exchange activations in the forward pass"
    return ""
