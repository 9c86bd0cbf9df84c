"""Tells copies of a tensor from different shards, where the script refuses one device and so shows no whole model.

Each shard that is not a DTensor's gets a name of its own. Ranks hold the same one if they start with the same values,
or if nothing in the forward pass joins what they compute.
"""

from kvproof.guest.protocol.shards import Holding, Holdings, Place
from kvproof.script.judges import replicas
from kvproof.script.sharding.placing import Placing
from kvproof.script.sharding.survey import ALONE, Axis, NotUnderstood, Survey, content_of, fed_calls, is_dispatch


class _Unaided:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._stages = survey, survey.chain
        self._held = [[each for each in held if not each.alias_of] for held in survey.held]
        if self._stages != ALONE:
            used = {each.name for held in self._held for each in held if each.used}
            self._held = [[each for each in held if each.used or each.name not in used] for held in self._held]
        self._by_name = [{each.name: each for each in held} for held in self._held]
        self._axes = [axis for axis in survey.axes if axis.crosses(self._stages) and self._splits_something(axis)]
        if any(rank.of(Holdings)[0].computed_over for rank in survey.ranks):  # its DTensors are what it splits
            self._axes = [axis for axis in self._axes if any(map(is_dispatch, survey.exchanges(axis)))]

    def _splits_something(self, axis: Axis) -> bool:
        joins = any(each.inside for each in self._survey.exchanges(axis)) or self._survey.gathers_weights(axis)
        held = ((axis.group(rank), own) for rank, each in enumerate(self._held) for own in each if own.has_gradient)
        apart = (
            (group, own)
            for group, own in held
            if not (own.content or own.constant) or self._start_apart(own.name, group)
        )
        # Replicas that start apart still get one gradient.
        return joins and any(self._differ(own, group, "gradient", 0) for group, own in apart)

    def _start_apart(self, name: str, ranks: list[int]) -> bool:
        held = [(rank, self._by_name[rank].get(name)) for rank in ranks]
        return len({own and content_of(self._survey.held, rank, own) for rank, own in held}) > 1

    def _differ(self, own: Holding, ranks: list[int], part: str, step: int) -> bool:
        sketches = [getattr(self._survey.ranks[rank].steps[step], part).get(own.known_as) for rank in ranks]
        return not all(sketches) or replicas.split(step, [{own.name: each} for each in sketches]) is not None

    def _part(self, own: Holding, ranks: list[int]) -> bool:
        return own.kind == "trained" and self._differ(own, ranks, "weights", self._survey.steps - 1)

    def _is_split(self, rank: int, own: Holding, axis: Axis) -> bool:
        group = axis.group(rank)
        if not own.content and not own.constant:
            return self._part(own, group)
        if self._start_apart(own.name, group) or not (own.constant and self._part(own, group)):
            return self._start_apart(own.name, group)
        layer = [each for each in self._held[rank] if each.name.rpartition(".")[0] == own.name.rpartition(".")[0]]
        fits_an_exchange = any(event.shape[-1:] == own.shape for event in self._survey.exchanges(axis))
        if fits_an_exchange and own.after_sum:
            return False  # it is added to what the ranks have summed
        if any(self._start_apart(each.name, group) and set(own.shape) <= set(each.shape) for each in layer):
            return True  # the bias of a layer that is split
        if not fits_an_exchange:
            raise NotUnderstood(
                f"{own.name} starts alike on the ranks and then differs, so it may or may not be a shard"
            )
        return False

    def _starts_as(self, first: int, other: Holding, rank: int, own: Holding) -> bool:
        return content_of(self._survey.held, first, other) == content_of(self._survey.held, rank, own)

    def _is_seeded_alike(self, first: int, rank: int) -> bool:
        """Say whether two stages' equal first weights may be different layers, rather than a table and its head."""
        reads_tokens = any(call.indices for call in fed_calls(self._survey.ranks[first].steps[0])[:1])
        seconds = [next((each for each in self._held[at][1:] if not each.constant), None) for at in (first, rank)]
        one, other = seconds
        return not reads_tokens or bool(one and other and self._starts_as(first, one, rank, other))

    def _has_one_gradient(self, first: int, other: Holding, rank: int, own: Holding) -> bool:
        one, two = (
            self._survey.ranks[at].steps[0].gradient.get(each.known_as) for at, each in ((first, other), (rank, own))
        )
        return bool(one and any(one)) and one == two

    def _tied_to(self, rank: int, own: Holding) -> Holding | None:
        """Stages that are seeded alike start with equal layers too, but those come first in both."""
        first = self._stages.group(rank)[0]
        if first == rank or own.constant or not own.content:
            return None
        for other in (each for each in self._held[first] if self._starts_as(first, each, rank, own)):
            by_seed = own is self._held[rank][0] and self._is_seeded_alike(first, rank)
            if (other is self._held[first][0] and not by_seed) or self._has_one_gradient(first, other, rank, own):
                return other
        return None

    def _name(self, rank: int, own: Holding, placing: Placing) -> str:
        if tied := self._tied_to(rank, own):
            return self._name(self._stages.group(rank)[0], tied, placing)
        labels = [f"stage {self._stages.index(rank)}"] * (self._stages != ALONE)
        for axis in (axis for axis in self._axes if self._is_split(rank, own, axis)):
            placing.axes.add(axis)
            labels.append(f"shard {axis.index(rank)}")
        return f"{own.name} ({', '.join(labels)})" if labels else own.name

    def run(self) -> Placing | None:
        placing, taken = Placing([{} for _ in self._held]), set()
        for rank, held in enumerate(self._held):
            for own in held:
                name = self._name(rank, own, placing)
                placing.places[rank][own.known_as] = Place(name, None, name not in taken)
                taken.add(name)
        return placing if placing.axes or self._stages != ALONE else None


def placing(survey: Survey) -> Placing | None:
    """Return None if the ranks hold the same plain tensors. Raises `NotUnderstood`."""
    return _Unaided(survey).run()
