"""Finds which of one device's weights each tensor of a rank is, or is a shard of.

Where the ranks start from one device's values, those show it. Otherwise the ranks' layers are laid end to end in the
order in which they were registered. A name counts only as a path that is the same in two runs of one script.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy as np

from kvproof.guest.protocol.shards import Holding
from kvproof.script.sharding.survey import ALONE, Axis, Survey, content_of, is_dispatch

Names = list[dict[str, Holding]]  # by rank and its own name: one device's tensor


def slices_of(holding: Holding, dimension: int) -> list[int]:
    return np.frombuffer(holding.slices[dimension], np.int64).tolist() if holding.slices else []


def _stem(name: str) -> str:
    """Leave out the model's label, and the numbers of layers."""
    return re.sub(r"\d+", "#", name.rpartition(":")[2])


def _numbers(name: str) -> list[str]:
    return re.findall(r"\d+", name.rpartition(":")[2])


def _in_common(one: str, other: str) -> int:
    return len(list(takewhile(bool, map(str.__eq__, one.split("."), other.split(".")))))


def _can_be_of(own: Holding, whole: Holding) -> bool:
    return len(own.shape) == len(whole.shape) and all(a <= b for a, b in zip(own.shape, whole.shape, strict=True))


class Naming:
    def __init__(self, survey: Survey, held: list[list[Holding]], stages: Axis) -> None:
        self._survey, self._held, self._stages = survey, held, stages
        self._whole = {each.name: each for each in survey.whole}
        self._contents: dict[int, list[Holding]] = defaultdict(list)
        self._slices: dict[tuple[int, int], dict[str, Holding]] = defaultdict(dict)
        for each in (each for each in survey.whole if each.content and not each.constant):
            self._contents[each.content].append(each)
            for dimension in range(len(each.slices)):
                for value in slices_of(each, dimension):
                    self._slices[dimension, value][each.name] = each

    def _first(self, whole: Holding) -> Holding:
        return self._whole[whole.alias_of] if whole.alias_of else whole

    def _covering(self, names: Names | None, *, wholly: bool = True) -> Names | None:
        """Return the names if all of the ranks' tensors have one, and every weight of one device's is among them."""
        if names is None or any(
            each.name not in own for own, held in zip(names, self._held, strict=True) for each in held
        ):
            return None
        names = [{name: self._first(whole) for name, whole in own.items()} for own in names]
        wanted = {
            each.name for each in self._survey.whole if not each.alias_of and (each.used or self._stages == ALONE)
        }
        return names if not wholly or wanted <= {whole.name for own in names for whole in own.values()} else None

    def alike(self) -> Names | None:
        """Each tensor has the name that it has on one device."""
        paths: dict[str, list[Holding]] = defaultdict(list)
        for each in self._survey.whole:
            paths[each.name.rpartition(":")[2]].append(each)
        known = {path: found[0] for path, found in paths.items() if len(found) == 1} | self._whole
        found = [
            {
                own.name: whole
                for own in held
                if (whole := known.get(own.name) or known.get(own.name.rpartition(":")[2]))
            }
            for held in self._held
        ]
        return self._covering(found)

    def _with_its_values(self, rank: int, own: Holding) -> Holding | None:
        if own.constant or not own.content:
            return None
        found = [each for each in self._contents.get(content_of(self._held, rank, own), []) if each.shape == own.shape]
        for dimension in range(len(own.slices)) if not found else ():
            holders = [self._slices.get((dimension, value), {}) for value in slices_of(own, dimension) if value]
            found += [each for name, each in holders[0].items() if all(name in it for it in holders)] if holders else []
        return found[0] if len({each.name for each in found}) == 1 and _can_be_of(own, found[0]) else None

    def _beside(self, position: int, held: list[Holding], found: dict[str, Holding]) -> Holding | None:
        """Place a tensor that its values do not, as a bias of zeros, by the nearest ones that they do."""
        own, order = held[position], self._survey.whole
        before = [at for at in range(position) if held[at].name in found][-1:]
        after = [at for at in range(position, len(held)) if held[at].name in found][:1]
        anchors = sorted([*before, *after], key=lambda at: -_in_common(held[at].name, own.name))
        places = [order.index(found[held[at].name]) + position - at for at in anchors]
        options = [*(order[at] for at in places if 0 <= at < len(order)), self._whole.get(own.name)]
        free = [each for each in options if each and _can_be_of(own, each) and each not in found.values()]
        alike = (each for each in free if each.name.rpartition(".")[2] == own.name.rpartition(".")[2])
        # One device may keep its layers in other containers than a stage does.
        alike_in_value = (each for each in alike if own.constant and each.content == own.content)
        return next((each for each in free if _stem(each.name) == _stem(own.name)), None) or next(alike_in_value, None)

    def with_a_gap(self) -> Names | None:
        """The stages may leave out a layer. Stages that are only seeded alike would have the same ones."""
        names = self.by_values(wholly=False) if self._stages != ALONE else None
        tied = {each.alias_of for each in self._survey.whole}
        line = (
            [name for rank in self._stages.group(0) for name in {each.name for each in names[rank].values()} - tied]
            if names
            else []
        )
        return names if len(set(line)) == len(line) else None

    def by_values(self, *, wholly: bool = True) -> Names | None:
        names = []
        for rank, held in enumerate(self._held):
            found = {own.name: whole for own in held if (whole := self._with_its_values(rank, own))}
            for position, own in enumerate(held):
                whole = found.get(own.alias_of) or (None if own.name in found else self._beside(position, held, found))
                if whole:
                    found[own.name] = whole
            names.append(found)
        return self._covering(names, wholly=wholly)

    def in_order(self, *, dealt: bool) -> Names | None:
        """With `dealt`, experts go to the ranks in turn, and a rank's second stage is on the way back."""
        stems = self._covering(self._end_to_end(_stem, dealt=dealt))
        return stems or self._covering(self._end_to_end(lambda _: "", dealt=dealt))

    def _end_to_end(self, stem_of: Callable[[str], str], *, dealt: bool) -> Names | None:
        names: Names = [{} for _ in self._held]
        for stem in dict.fromkeys(stem_of(each.name) for each in self._survey.whole):
            wanted = [each for each in self._survey.whole if stem_of(each.name) == stem]
            for rank in range(len(names)):
                line = [pair for pair in self._line(rank, back=dealt) if stem_of(pair[1].name) == stem]
                positions = self._positions(rank, [own for _, own in line], wanted, dealt=dealt)
                for (holder, own), position in zip(line, positions, strict=False):
                    if holder == rank and _can_be_of(own, wanted[position]):
                        names[rank][own.name] = wanted[position]
        return names

    def _line(self, rank: int, *, back: bool) -> Iterator[tuple[int, Holding]]:
        """Yield the tensors of a rank's pipeline, stage by stage. Each of a rank's models is a stage."""
        group = self._stages.group(rank)
        labels = {
            peer: list(dict.fromkeys(each.name.rpartition(":")[0] for each in self._held[peer])) for peer in group
        }
        for turn in range(max(map(len, labels.values()))):
            for peer in group[:: -1 if back and turn % 2 else 1]:
                own = (
                    each for each in self._held[peer] if [each.name.rpartition(":")[0]] == labels[peer][turn : turn + 1]
                )
                yield from ((peer, each) for each in own)

    def _positions(self, rank: int, line: list[Holding], wanted: list[Holding], *, dealt: bool) -> list[int]:
        """Where a pipeline has too few of some layer, those are experts, and other ranks have the rest."""
        if len(line) == len(wanted):
            return list(range(len(line)))
        axes = [
            each for each in self._survey.axes if each.length * len(line) == len(wanted) and each.crosses(self._stages)
        ]
        counts = [
            [len(set(each)) for each in zip(*(_numbers(it.name) for it in both), strict=False)]
            for both in (line, wanted)
        ]
        fewer = [at for at, (own, whole) in enumerate(zip(*counts, strict=False)) if own < whole]
        if not axes or _stem(wanted[0].name) != _stem(wanted[-1].name):
            return []
        axis = max(axes, key=lambda each: (any(map(is_dispatch, found := self._survey.exchanges(each))), bool(found)))
        lists = len({tuple(_numbers(each.name)[: fewer[-1]]) for each in wanted}) if fewer else 1
        size = max(1, len(line) // lists)  # of a rank's part of one list of experts
        run = max(1, size // counts[0][fewer[-1]]) if dealt and fewer else size
        return [at // run * run * axis.length + axis.index(rank) * run + at % run for at in range(len(line))]
