"""Ranks that split a model work on one batch, and their shards start as different as one device's weights are."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kvproof.guest.protocol.epochs import LoaderUse
from kvproof.guest.protocol.shards import Holding, Place
from kvproof.model.passing import Pass
from kvproof.script.judges.comparison import Comparison
from kvproof.script.judges.finding import Finding, Outcome, place, some
from kvproof.script.sharding.naming import slices_of
from kvproof.script.sharding.survey import batches_of, fed_calls, inputs_of, weights_of
from kvproof.script.trial import Trial

_FEWEST_ELEMENTS = 4
_SEED_APART = "cut the shards from one whole weight, or seed their initialisation by the rank's place in its group"


def _replay_agrees(trial: Trial) -> bool:
    """One device, with the first rank's batch alone, gets the ranks' gradient."""
    return bool(trial.in_step) and Comparison(trial, 0, before_clip=False).has_a_parallel


def _replay_is_sound(trial: Trial) -> bool:
    if trial.mirrored or trial.split.is_guess or not trial.in_step:
        return False
    return Comparison(trial, 0, before_clip=False).joined_is_faithful


def _read_apart(trial: Trial, one: int, other: int) -> bool:
    """A rank may be sent its peer's batch, in place of the one that it has read."""
    layout, ranks = trial.split.layout, (trial.ranks[one], trial.ranks[other])
    batches, inputs = ([of(rank, trial.in_step) for rank in ranks] for of in (batches_of, inputs_of))
    differ = all(batches) and any(a != b for a, b in zip(*batches, strict=False))
    if layout.index(one, "pipeline") != layout.index(other, "pipeline"):
        is_last = layout.index(other, "pipeline") == layout.pipeline - 1
        if not _replay_is_sound(trial):  # each stage may load only its own half of the samples
            firsts = [rank.epochs[0] for rank in ranks if rank.epochs]
            differ &= len(firsts) == 2 and firsts[0].fingerprint == firsts[1].fingerprint != 0
        return is_last and differ and not _replay_agrees(trial)
    if not all(inputs) or inputs[0] == inputs[1] or layout.index(one, "pipeline"):
        return False
    shapes = [fed_calls(trace.steps[0])[:1] for trace in (ranks[0], trial.baseline) if trace.steps]
    is_uncut = len(shapes) == 2 and all(shapes) and shapes[0][0].shape[1:] == shapes[1][0].shape[1:]
    return (differ if all(batches) else is_uncut) and not _replay_agrees(trial)


def judge_batches(trial: Trial) -> Iterator[Outcome]:
    pairs = [(rank, peer) for rank in trial.split.readers for peer in trial.split.peers(rank)[1:]]
    for one, other in pairs:
        if _read_apart(trial, one, other):
            message = f"ranks {one} and {other} compute one forward pass between them, and read different batches"
            sites = [use.site for use in trial.ranks[other].of(LoaderUse) if use.training]
            sites += [call.site for call in fed_calls(trial.ranks[other].steps[0])]
            pattern = "shard and seed the data by the rank's place among the replicas, and not by its global rank"
            yield Finding("fail", "batches-apart", message, place(*sites[:1]), "", "one batch on both", pattern)
            return
    if pairs and _replay_agrees(trial):
        yield Pass(
            {"ranks that share a batch": trial.devices}, summary=f"{len(trial.split.peers(0))} ranks share each batch"
        )


def _has_no_twins(whole: Holding) -> bool:
    """Say whether one device's rows and columns are all different, but for some of zeros."""
    slices = ([each for each in slices_of(whole, at) if each] for at in range(len(whole.slices)))
    return bool(whole.slices) and all(len(set(each)) == len(each) for each in slices)


def _twins(trial: Trial) -> Iterator[tuple[str, int, int]]:
    """Yield each weight of which two ranks of one stage hold different parts with the same values."""
    whole = {each.known_as: each for each in weights_of(trial.baseline)}
    parts: dict[tuple[int, int], list[tuple[int, Holding, object]]] = defaultdict(list)
    for rank, holdings in enumerate(trial.holdings):
        for own in holdings.tensors:
            at = trial.split.places[rank].get(own.known_as) if trial.split.places else Place(own.known_as)
            if at and at.name in whole and own.content and not own.constant and whole[at.name].kind == "trained":
                key = trial.split.layout.index(rank, "pipeline"), own.content
                parts[key].append((rank, whole[at.name], (at.shard, own.shard)))
    for (rank, first, shard), *others in parts.values():
        for peer, other, other_shard in others:
            in_one = first is other and shard != other_shard and _has_no_twins(first)
            if (
                peer != rank
                and (in_one or first.content != other.content)
                and max(first.shape, default=0) >= _FEWEST_ELEMENTS
            ):
                yield first.name, rank, peer


def judge_start(trial: Trial) -> Iterator[Finding]:
    """On cards a DTensor's shards get different random numbers from one seed, and on the CPU they do not."""
    is_cut = trial.split.places or any(own.shard for holdings in trial.holdings for own in holdings.tensors)
    if trial.split.layout.tensor > 1 and not is_cut:
        message = "the ranks sum activations that they each compute from the same weights and samples"
        yield Finding("fail", "shards-alike", message, "before the first step", pattern=_SEED_APART)
    if found := [] if trial.simulates_cards and not trial.split.places else list(_twins(trial)):
        name, rank, peer = found[0]
        seen = f"ranks {rank} and {peer} start with the same values in {some(dict.fromkeys(each[0] for each in found))}"
        pattern = _SEED_APART
        message = "different shards of the model start as copies of each other"
        yield Finding(
            "fail",
            "shards-alike",
            message,
            place("before the first step", name),
            seen,
            "different values, as on one device",
            pattern,
        )


def judge_idle_clipping(trial: Trial) -> Iterator[Finding]:
    """ZeRO takes the gradients off the weights. A sketch's norm is only near the gradient's, hence the margin."""
    for event in trial.ranks[0].happened("clips-nothing"):
        gradient = trial.ranks[0].steps[event.step].gradient if event.step < trial.in_step else {}
        size = math.hypot(*(float(np.linalg.norm(np.frombuffer(each))) for each in gradient.values()))
        if size > 1.5 * float(event.detail):
            yield Finding(
                "fail",
                "clipping-differs",
                "the script clips weights that hold no gradient, so the step is not clipped to its limit",
                place(f"step {event.step + 1}", event.site),
                f"a norm of about {size:.2g}",
                f"at most {event.detail}",
                "DeepSpeed keeps the gradients itself: set gradient_clipping in its config",
            )
            return


def _stale_masters(trial: Trial) -> Iterator[Finding]:
    """A later change, such as a clamp, may be meant for the forward pass alone."""
    for event in [event for rank in trial.ranks for event in rank.happened("master-stale")][:1]:
        message = "the model's weights were changed, and the step overwrites that from the optimizer's own copy of them"
        pattern = "load or initialise them before deepspeed.initialize, or set them with safe_set_full_fp32_param"
        where = place(f"before step {event.step + 1}", event.detail, event.site)
        yield Finding("warn" if event.step else "fail", "update-lost", message, where, pattern=pattern)


def judge_optimizers(trial: Trial) -> Iterator[Finding]:
    """Sharding a model puts new parameters in the place of its own."""
    yield from _stale_masters(trial)
    for rank, holdings in enumerate(trial.holdings):
        stale = [each.shape for each in holdings.tensors if not (each.in_model or each.has_gradient)]
        lost = [
            each.name
            for each in holdings.tensors
            if each.mesh and each.has_gradient and not each.optimized and each.shape in stale
        ]
        if lost:
            message = (
                f"the optimizer holds the parameters from before the model was sharded, so {some(lost)} never trains"
            )
            where = place("step 1", lost[0], trial.ranks[rank].steps[0].sites.get("step", ""))
            yield Finding("fail", "update-lost", message, where, pattern="build the optimizer after sharding the model")
            return
