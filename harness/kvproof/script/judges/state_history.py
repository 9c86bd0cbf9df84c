"""The values that each piece of a script's state took, in one process and side by side in a trial."""

import math
from collections import defaultdict

import numpy as np

from kvproof.guest.protocol.state import InputShape, StateOverwritten, StatePiece, StateSeen, StateUsed
from kvproof.script.judges.comparison import Vector, norm
from kvproof.script.recording import Trace
from kvproof.script.trial import Trial

_ROUNDING = {"bfloat16": 2 * 2.0**-7, "float16": 2 * 2.0**-10}
_WIDE_ROUNDING = 256 * 2.0**-23


def vector(piece: StatePiece) -> Vector:
    return np.frombuffer(piece.sketch)


def rounding(piece: StatePiece) -> float:
    return _ROUNDING.get(piece.dtype, _WIDE_ROUNDING)


def distance(first: bytes, second: bytes) -> float:
    """Return the relative distance of two sketches. It is 0 if neither is finite, since that shows nothing."""
    if first == second:
        return 0.0
    one, other = np.frombuffer(first), np.frombuffer(second)
    finite = sum(bool(np.isfinite(each).all()) for each in (one, other))
    if finite < 2 or one.shape != other.shape:
        return math.inf if finite else 0.0
    return norm(one - other) / max(norm(one), norm(other), 1e-300)


def is_reordered(first: StatePiece, second: StatePiece) -> bool:
    """Say whether two tensors have the same rows, or the same columns."""
    pairs = zip(first.unordered, second.unordered, strict=False)
    return any(distance(*pair) <= rounding(first) for pair in pairs)


class History:
    """One process's state, as each step began."""

    def __init__(self, trace: Trace) -> None:
        self.values: dict[str, dict[int, StatePiece]] = defaultdict(dict)
        self.uses: dict[str, dict[str, str]] = defaultdict(dict)  # by name, the site of each
        self.overwritten: dict[str, dict[int, bytes]] = defaultdict(dict)
        now: dict[str, StatePiece] = {}
        for event in trace.log:
            if isinstance(event, StateSeen):
                now = {name: piece for name, piece in now.items() if name not in event.gone} | event.changed
                for name, piece in now.items():
                    self.values[name][event.step] = piece
            elif isinstance(event, StateUsed):
                for name in event.names:
                    self.uses[name].setdefault(event.how, event.site)
            elif isinstance(event, StateOverwritten):
                for name, sketch in event.sketches.items():
                    self.overwritten[name].setdefault(event.step, sketch)


class Kept:
    """One piece of state in all the runs of a trial, at the steps at which all ranks have it."""

    def __init__(self, name: str, ranks: list[History], joined: History, perturbed: History, count: int) -> None:
        self.name = name
        self.ranks = [own.values[name] for own in ranks]
        self.joined, self.perturbed = joined.values[name], perturbed.values[name]
        self.steps = [step for step in self.ranks[0] if step < count and all(step in own for own in self.ranks)]
        self.overwritten = [own.overwritten[name] for own in ranks]
        self.uses_by_rank = [own.uses[name] for own in ranks]
        self.uses = {how for own in (*ranks, perturbed) for how in own.uses[name]}
        pieces = [piece for own in self.ranks for piece in own.values()]
        self.origins = {origin for piece in pieces for origin in piece.origins}
        self.site = next((piece.site for piece in pieces if piece.site), "")

    @property
    def first(self) -> StatePiece:
        return self.ranks[0][self.steps[0]]

    @property
    def moves(self) -> list[tuple[int, int]]:
        """The pairs of consecutive steps between which rank 0's value changes."""
        own = self.ranks[0]
        pairs = zip(self.steps, self.steps[1:], strict=False)
        return [(before, step) for before, step in pairs if own[before].sketch != own[step].sketch]

    @property
    def is_constant(self) -> bool:
        return all(len({piece.sketch for piece in own.values()}) == 1 for own in self.ranks)

    @property
    def moves_on_rank_0_alone(self) -> bool:
        return len(self.moves) > 2 and len({piece.sketch for own in self.ranks[1:] for piece in own.values()}) == 1

    @property
    def has_one_shape(self) -> bool:
        """What has a row for each sample is larger in the joined replay, or varies with the batch."""
        runs = [*self.ranks, self.joined]
        return all(len({tuple(own[step].shape) for own in runs if step in own}) == 1 for step in self.steps)


def all_kept(trial: Trial, count: int) -> list[Kept]:
    """Return the pieces that every rank has at some of the first `count` steps."""
    ranks = list(map(History, trial.ranks))
    joined, perturbed = History(trial.joined_replay), History(trial.perturbed_replay)
    pieces = (Kept(name, ranks, joined, perturbed, count) for name in list(ranks[0].values))
    return [kept for kept in pieces if kept.steps]


def batch_sizes(trial: Trial) -> set[int]:
    """Return the sizes that may be a rank's number of samples. A sequence's steps may come before them."""
    return {size for event in trial.ranks[0].of(InputShape)[:1] for size in event.shape[:2] if size > 1}
