"""Says how the ranks split the model, or that kvproof could not place their parts in one device's."""

from collections.abc import Iterator

from kvproof.guest.protocol.events import Forward
from kvproof.script.judges import replicas, rows
from kvproof.script.judges.finding import Finding
from kvproof.script.sharding.assembly import UNCOVERED
from kvproof.script.trial import Trial


def _signs(trial: Trial) -> Iterator[str]:
    """Yield what shows that the ranks hold different parts of the model, where they were taken for replicas."""
    steps = [step for rank in trial.ranks for step in rank.steps]
    if any(step.computes_on_shards for step in steps):
        yield "a layer computes with a shard of its weight"
    firsts = trial.at(0)
    weights = [step.weights for step in firsts]
    apart = replicas.split(0, weights) is not None or not replicas.compared(weights)
    for whole in trial.baseline.steps[:1] if apart else ():
        if (held := max(step.elements for step in firsts)) < whole.elements:
            yield f"no rank holds more than {held} of one device's {whole.elements} parameters"
        held = max(step.optimized_elements for step in firsts)
        if held < whole.optimized_elements and len({tuple(step.gradient) for step in firsts}) == 1:
            yield f"each rank's optimizer holds a flat shard: {held} of one device's {whole.optimized_elements} numbers"
    if any(step.exchanges_activations for step in steps):
        if apart:
            yield "the ranks hold different weights, and exchange activations in the forward pass"
        if all(rows.twins([step.rows for step in trial.at(index)]) for index in range(trial.together)):
            yield "the ranks share each batch, and exchange activations in the forward pass"


def _why_not_placed(trial: Trial) -> str:
    for event in (event for rank in trial.ranks for event in rank.happened("unknown-sharding")):
        return f"it uses {event.detail}"
    for event in (event for rank in trial.ranks for event in rank.happened(UNCOVERED)):
        return f"the ranks' shards of {event.detail} overlap, or leave a gap"
    if trial.not_understood or trial.split.computes_apart or not trial.together:
        return trial.not_understood
    return next(_signs(trial), "")


def judge(trial: Trial) -> Finding | None:
    if not (reason := _why_not_placed(trial)):
        return None
    message = f"the script splits its model over the ranks, and kvproof could not place their parts: {reason}"
    pattern = "each rank's tensors have to be parts of those that the script has on one device"
    if not trial.baseline.steps:
        pattern = "the script does not train on one device. Have it take the sizes of its groups from the world size"
    where = next((call.site for call in trial.ranks[0].of(Forward) if call.training), "")
    return Finding("error", "out-of-scope", message, where, pattern=pattern)
