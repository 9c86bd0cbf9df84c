"""Finds where each tensor of a rank lies in one device's model, for a script that splits it by hand."""

from dataclasses import dataclass, field

from kvproof.guest.protocol.shards import Holding, Holdings, Place, Shard, runs_of
from kvproof.script.sharding.assembly import cover
from kvproof.script.sharding.naming import Names, Naming, slices_of
from kvproof.script.sharding.survey import Axis, NotUnderstood, Survey, content_of, is_dispatch

# Where the values do not show it: shards lie end to end; a fused weight's parts each do; rows are dealt out in turn.
_GUESSES = ("end to end", "fused", "dealt")


@dataclass
class Placing:
    places: list[dict[str, Place]]
    axes: set[Axis] = field(default_factory=set)  # along which the ranks hold different shards or experts
    is_certain: bool = True  # the ranks start from one device's values, which leaves no other way


class _Placer:
    def __init__(self, survey: Survey, held: list[list[Holding]], stages: Axis, guess: str) -> None:
        self._survey, self._held, self._stages, self._guess = survey, held, stages, guess
        naming = Naming(survey, held, stages)
        is_whole = all(len(each) == len(survey.whole) for each in held)
        names = (naming.alike() if is_whole else None) or naming.by_values() or naming.alike()
        names = names or naming.in_order(dealt=guess == "dealt") or naming.with_a_gap()
        if names is None:
            counts = ", ".join(str(len(each)) for each in held)
            raise NotUnderstood(
                f"the ranks hold {counts} weights, which do not make up one device's {len(survey.whole)}"
            )
        self._names: Names = names
        self._own = [{names[rank][each.name].name: each for each in own[::-1]} for rank, own in enumerate(held)]
        self._found: dict[tuple[int, str, int], tuple[Axis, list[int]]] = {}  # by rank, name and dimension
        self.placing = Placing([{} for _ in held])

    def _candidates(self, rank: int, own: Holding, whole: Holding, dimension: int) -> list[Axis]:
        """List the axes along which the sizes add up, the likeliest first."""

        def peers(axis: Axis) -> list[Holding]:
            return [self._own[peer][whole.name] for peer in axis.group(rank) if whole.name in self._own[peer]]

        def adds_up(axis: Axis) -> bool:
            sizes = [each.shape[dimension] for each in peers(axis)]
            return len(sizes) == axis.length and 0 <= sum(sizes) - whole.shape[dimension] < max(sizes)

        def likelihood(axis: Axis) -> tuple[bool, int, bool]:
            exchanges = self._survey.exchanges(axis)
            contents = {
                content_of(self._held, peer, each) for peer, each in zip(axis.group(rank), peers(axis), strict=True)
            }
            of_experts = dimension == 0 and len(own.shape) > 2
            works = bool(exchanges) or self._survey.gathers_weights(axis)
            return works, len(contents), any(map(is_dispatch, exchanges)) == of_experts

        taken = [
            axis
            for (at, name, other), (axis, _) in self._found.items()
            if (at, name) == (rank, whole.name) and other != dimension
        ]
        axes = (axis for axis in self._survey.axes if adds_up(axis) and all(map(axis.crosses, taken)))
        return sorted(axes, key=likelihood, reverse=True)

    def _by_values(self, rank: int, whole: Holding, dimension: int, axis: Axis) -> list[int] | None:
        """Return the indices at which a rank's slices are one device's, if those of its group then are all of them."""
        at = {value: index for index, value in enumerate(slices_of(whole, dimension))}
        size, found = whole.shape[dimension], {}
        for peer in axis.group(rank):
            own = self._own[peer][whole.name]
            found[peer] = [] if own.shard else [at.get(value, size) for value in slices_of(own, dimension)]
        everything = sorted(index for each in found.values() for index in each if index < size)
        return found[rank] if everything == list(range(size)) else None

    def _folds(self, rank: int, own: Holding, dimension: int) -> int:
        """A fused weight makes two or three times as much as the next layer that is split takes in."""
        held = self._held[rank]
        for later in held[held.index(own) + 1 :]:
            whole = self._names[rank][later.name]
            sizes = [mine for mine, size in zip(later.shape, whole.shape, strict=True) if mine != size]
            if len(later.shape) > 1 and sizes:
                return next((folds for folds in (2, 3) if sizes[-1] * folds == own.shape[dimension]), 1)
        return 1

    def _guessed(self, rank: int, own: Holding, whole: Holding, dimension: int, axis: Axis) -> list[int]:
        sizes = [self._own[peer][whole.name].shape[dimension] for peer in axis.group(rank)]
        size, start = own.shape[dimension], sum(sizes[: axis.index(rank)])
        if self._guess == "dealt" and len(own.shape) > 2 and dimension == 0:
            return list(range(axis.index(rank), size * axis.length, axis.length))
        folds = self._folds(rank, own, dimension) if self._guess == "fused" and len(set(sizes)) == 1 else 1
        return [
            fold * sum(sizes) // folds + start // folds + at for fold in range(folds) for at in range(size // folds)
        ]

    def _like_a_neighbour(
        self, rank: int, own: Holding, whole: Holding, dimension: int
    ) -> tuple[Axis, list[int]] | None:
        """A bias lies where the rows or the columns of its layer's weight do. A constant follows the nearest weight."""
        held, layer = self._held[rank], own.name.split(".")[:-1]

        def distance(other: Holding) -> tuple[int, int]:
            path = other.name.split(".")[:-1]
            shared = sum(path[:depth] == layer[:depth] for depth in range(1, len(layer) + 1))
            return -shared, abs(held.index(other) - held.index(own))

        beside = [each for each in held if each.name.split(".")[:-1] == layer and len(each.shape) > len(own.shape)]
        for other in (*beside, *(sorted(held, key=distance) if own.constant else ())):
            other_whole = self._names[rank][other.name]
            for at, sizes in enumerate(zip(other.shape, other_whole.shape, strict=False)):
                found = self._found.get((rank, other_whole.name, at))
                if found and other is not own and sizes == (own.shape[dimension], whole.shape[dimension]):
                    return found
        return None

    def _indices(self, rank: int, own: Holding, whole: Holding, dimension: int) -> list[int]:
        if own.shape[dimension] == whole.shape[dimension]:
            return list(range(own.shape[dimension]))
        axes = self._candidates(rank, own, whole, dimension)
        seen = ((axis, indices) for axis in axes if (indices := self._by_values(rank, whole, dimension, axis)))
        found = next(seen, None)
        self.placing.is_certain &= found is not None or own.constant
        found = found or self._like_a_neighbour(rank, own, whole, dimension)
        if not (found or axes):
            shapes = f"{own.shape} on rank {rank}, and {whole.shape} on one device"
            raise NotUnderstood(f"no group of ranks holds all of {whole.name}, whose shape is {shapes}")
        found = self._found[rank, whole.name, dimension] = found or (
            axes[0],
            self._guessed(rank, own, whole, dimension, axes[0]),
        )
        self.placing.axes.add(found[0])
        return found[1]

    def _place(self, rank: int, own: Holding) -> Place:
        whole = self._names[rank][own.name]
        if len(own.shape) != len(whole.shape):
            raise NotUnderstood(
                f"{whole.name} has the shape {own.shape} on rank {rank}, and {whole.shape} on one device"
            )
        if own.shape == whole.shape:
            is_seen = own.content != 0 and content_of(self._held, rank, own) == whole.content
            self.placing.is_certain &= is_seen or own.constant or own.name == whole.name
            return Place(whole.known_as)
        runs = [runs_of(self._indices(rank, own, whole, dimension)) for dimension in range(len(own.shape))]
        return Place(whole.known_as, Shard(whole.shape, runs))

    def _note_experts(self) -> None:
        """Find the axes along which ranks of one stage hold different layers."""
        layers = [set(own) for own in self._own]
        for rank in range(len(layers)):
            stage = [peer for peer in range(len(layers)) if self._stages.index(peer) == self._stages.index(rank)]
            everything = set().union(*(layers[peer] for peer in stage))
            axes = [
                axis
                for axis in self._survey.axes
                if axis.crosses(self._stages)
                and set().union(*(layers[peer] for peer in axis.group(rank))) == everything
            ]
            if layers[rank] != everything:
                if not axes:
                    raise NotUnderstood("the ranks hold different layers, and do not form a grid")
                self.placing.axes.add(min(axes, key=lambda axis: axis.length))

    def run(self) -> Placing:
        holders: dict[str, list[Shard | None]] = {}
        for rank, held in enumerate(self._held):
            firsts = (own for own in held if not own.alias_of)
            for own in sorted(firsts, key=lambda each: (each.constant, -len(each.shape))):
                place = self._place(rank, own)
                if any(each.name == place.name for each in self.placing.places[rank].values()):
                    raise NotUnderstood(f"rank {rank} holds {place.name} twice, where one device has it once")
                known = holders.setdefault(place.name, [])
                self.placing.places[rank][own.known_as] = Place(place.name, place.shard, place.shard not in known)
                known.append(place.shard)
        for name, shards in holders.items():
            distinct = tuple(dict.fromkeys(filter(None, shards)))
            if not all(cover(shard, distinct)[1] for shard in distinct):
                raise NotUnderstood(f"the ranks' shards of {name} overlap, or leave a gap")
        self._note_experts()
        self._add_buffers()
        return self.placing

    def _add_buffers(self) -> None:
        """Only one that every rank has alike is surely one device's. Others, as offsets, are each rank's own."""
        traces = (self._survey.baseline, *self._survey.ranks)
        whole, *held = ([each for each in trace.of(Holdings)[0].tensors if each.kind == "buffer"] for trace in traces)
        for each in whole:
            found = [[own.content for own in rank if (own.name, own.shape) == (each.name, each.shape)] for rank in held]
            if found[0] and all(own == found[0] for own in found) and self._stages.length == 1:
                for rank, places in enumerate(self.placing.places):
                    places[each.known_as] = Place(each.known_as, None, rank == 0)


def placings(survey: Survey, held: list[list[Holding]], stages: Axis) -> list[Placing]:
    """Return the ways in which the ranks may hold one device's weights, the likeliest first. Raises `NotUnderstood`."""
    found = [_Placer(survey, held, stages, _GUESSES[0]).run()]
    for guess in () if found[0].is_certain else _GUESSES[1:]:
        try:
            other = _Placer(survey, held, stages, guess).run()
        except NotUnderstood:
            continue
        found += [other] * all(other.places != each.places for each in found)
    return found
