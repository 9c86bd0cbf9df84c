"""Finds a script's layout from its process groups, its tensors, and the data that its ranks were seen to read."""

import math
from dataclasses import replace

from kvproof.guest.layout import AXES, Layout
from kvproof.guest.protocol.shards import Holding, Holdings, Split
from kvproof.script.judges import replicas
from kvproof.script.sharding import unaided
from kvproof.script.sharding.placing import Placing, placings
from kvproof.script.sharding.survey import ALONE, Axis, NotUnderstood, Survey, batches_of, is_dispatch, is_sum
from kvproof.script.trial import Trial


def _elements(held: list[Holding]) -> int:
    """Count a tensor that says what it is a shard of as that whole."""
    has_copies = any(each.kind == "trained" and not each.optimized for each in held)  # in the optimizer, in their place
    counted = (each for each in held if not each.alias_of and (each.in_model or not has_copies))
    return sum(each.shard.elements if each.shard else math.prod(each.shape) for each in counted)


def _in_training(survey: Survey) -> list[list[Holding]]:
    """A stage may keep the whole model, and compute with a part."""
    if survey.chain == ALONE:
        return survey.held
    used = [{each.name for each in held if each.used} for held in survey.held]
    whole = _elements(survey.whole)
    return [
        [each for each in held if each.used or each.name not in set().union(*used)]
        if _elements(held) == whole
        else held
        for held in survey.held
    ]


def _placings(survey: Survey) -> tuple[Axis, list[Placing]]:
    """Return the pipeline's axis, and how the model is split by hand, if it is."""
    if not survey.baseline.steps:
        placing = unaided.placing(survey)
        return (survey.chain, [placing]) if placing else (ALONE, [])
    held = _in_training(survey)
    if min(map(_elements, held)) >= _elements(survey.whole):
        return ALONE, []
    firsts = [rank.steps[0].weights for rank in survey.ranks]
    apart = replicas.split(0, firsts) is not None or any(each.keys() != firsts[0].keys() for each in firsts)
    together = any(survey.exchanges(axis) or survey.gathers_weights(axis) for axis in survey.axes)
    if not (apart or together or survey.chain != ALONE):  # replicas, of a model whose size follows the device count
        return ALONE, []
    return survey.chain, placings(survey, held, survey.chain)


def _shares_a_batch(survey: Survey, axis: Axis) -> bool:
    if survey.has_same_inputs(axis) or survey.has_same_batches(axis):
        return True
    return not batches_of(survey.ranks[0], survey.steps) and survey.slices_its_samples(axis)


def _kind(survey: Survey, axis: Axis) -> str:
    """Name an axis along which the ranks compute with different weights."""
    exchanges = survey.exchanges(axis)
    if (survey.gathers_weights(axis) and not exchanges) or survey.pools_batches(axis):
        return "shard"
    if exchanges and all(map(is_dispatch, exchanges)):
        return "tensor" if survey.slices_its_samples(axis) and _shares_a_batch(survey, axis) else "expert"
    if _shares_a_batch(survey, axis):
        return "tensor"
    # Activations that are summed place by place have to be of one batch, unless the ranks have first pooled theirs.
    if any(map(is_sum, exchanges)) and not (survey.takes_in_data(axis) or any(map(is_dispatch, exchanges))):
        return "tensor"
    return "expert" if any(map(is_dispatch, exchanges)) else "shard"


def _is_context(survey: Survey, axis: Axis) -> bool:
    """Say whether ranks that hold the same weights each compute a part of one batch's samples."""
    if survey.has_same_inputs(axis):
        inside = any(each.inside for each in survey.exchanges(axis)[:1])
        if not inside or survey.pools_batches(axis):
            return False
        return len(survey.first_contents(axis)) > 1 or survey.slices_its_samples(axis)
    if not survey.baseline.steps:  # no run shows a whole sample
        # Keys and values have an axis of positions. A contrastive loss gathers one vector for each sample.
        passes = any(each.inside and not is_sum(each) and len(each.shape) > 2 for each in survey.exchanges(axis))
        return passes and (survey.has_same_batches(axis) or not batches_of(survey.ranks[0], survey.steps))
    if not survey.slices_its_samples(axis):
        return False
    return survey.has_same_batches(axis) or any(each.inside for each in survey.exchanges(axis))


def _sums_copies(survey: Survey, axis: Axis) -> bool:
    """Say whether ranks with one batch sum the same activations, as do those whose shards all start alike."""
    sums = any(each.inside and is_sum(each) for each in survey.exchanges(axis)[:1])
    return sums and survey.has_same_inputs(axis) and len(survey.first_contents(axis) - {0}) == 1


def _layout(devices: int, axes: dict[str, Axis]) -> Layout:
    """Fill the gaps between these axes with data parallelism."""
    lengths: dict[str, int] = {}
    stride = 1
    for name, axis in (*sorted(axes.items(), key=lambda each: each[1]), ("", Axis(devices, 1))):
        if axis.stride > stride:
            spare = [each for each in ("data", "shard", "expert") if each not in axes and each not in lengths]
            if not spare:
                raise NotUnderstood("its ranks form a grid with too many axes")
            lengths[spare[0]] = axis.stride // stride
        lengths |= {name: axis.length} if name else {}
        stride = axis.stride * axis.length
    return Layout(**lengths, order=[*(each for each in AXES if each not in lengths), *reversed(lengths)])


def _split(survey: Survey, stages: Axis, placing: Placing | None) -> Split:
    holdings = [rank.of(Holdings)[0] for rank in survey.ranks]
    computing = {survey.axis_of(group) for each in holdings for group in each.computed_over}
    computing |= placing.axes if placing else set()
    axes = {"pipeline": stages} if stages != ALONE else {}
    kinds = {axis: _kind(survey, axis) for axis in sorted(computing, key=lambda each: -each.length)}
    for axis, kind in sorted(kinds.items(), key=lambda each: each[1] != "tensor"):
        if kind not in axes and all(map(axis.crosses, axes.values())):
            axes[kind] = axis
        elif kind == "tensor" and not set(axis.group(0)) <= set(axes.get(kind, ALONE).group(0)):
            raise NotUnderstood("its layers are split along more than one axis, over ranks that share a batch")
    free = [axis for axis in survey.axes if all(map(axis.crosses, axes.values()))]
    if contexts := [axis for axis in free if _is_context(survey, axis)]:
        axes["context"] = max(contexts, key=lambda axis: axis.length)
    if not (axes or survey.baseline.steps) and (alike := [each for each in survey.axes if _sums_copies(survey, each)]):
        axes["tensor"] = alike[0]
    computes_apart = bool(axes)
    sharded = (group for held in survey.held for each in held for group in each.sharded_over)
    for axis in (axis for group in sharded for axis in survey.axes if axis.group(group[0]) == sorted(group)):
        if "shard" not in axes and all(map(axis.crosses, axes.values())):
            axes["shard"] = axis
    sharing = [axis for name, axis in axes.items() if name in ("pipeline", "context", "tensor")]
    # The stretches of a sequence that repeats itself are equal, and yet no stand-ins for the whole.
    whole = all(survey.has_same_inputs(axis) and not survey.slices_its_samples(axis) for axis in sharing)
    same_inputs = "pipeline" not in axes and whole
    return Split(_layout(survey.devices, axes), placing.places if placing else [], computes_apart, same_inputs)


def shows_one_part(trial: Trial) -> bool:
    """Say whether one device trains only a rank's part of the model, since the script fixes its groups' sizes."""
    if not (trial.baseline.steps and all(rank.steps and rank.of(Holdings) for rank in trial.ranks)):
        return False
    survey = Survey(trial.baseline, trial.ranks)
    if survey.chain != ALONE or _elements(survey.whole) > min(map(_elements, survey.held)):
        return False
    return unaided.placing(survey) is not None


def splits(trial: Trial) -> list[Split]:
    """Return how the ranks may share out the work, the likeliest way first. Raises `NotUnderstood`."""
    if not all(rank.steps and rank.of(Holdings) for rank in trial.ranks):
        return [Split(Layout(data=trial.devices))]
    survey = Survey(trial.baseline, trial.ranks)
    stages, found = _placings(survey)
    if not found or found[0].is_certain:
        return [_split(survey, stages, found[0] if found else None)]
    return [replace(_split(survey, stages, each), is_guess=True) for each in found]
