"""Tells from the ranks alone that a moving average takes in the sum of their means, where no replay can."""

from collections import defaultdict

import numpy as np

from kvproof.guest.protocol.state import MeanReduced
from kvproof.script.judges.comparison import Vector, norm
from kvproof.script.judges.state_history import Kept, vector
from kvproof.script.trial import Trial

_MISFIT = 0.01  # of the moves
_LEAST_EQUATIONS = 4


def _sums(trial: Trial, elements: int) -> dict[str, dict[int, Vector]]:
    """Return the sum of the ranks' means, by the line that all-reduces them and by step."""
    parts: dict[tuple[str, int], list[Vector]] = defaultdict(list)
    for rank in trial.ranks:
        for event in rank.of(MeanReduced):
            if event.elements == elements:
                parts[f"{event.site} {event.turn}", event.step].append(np.frombuffer(event.sketch))
    sums: dict[str, dict[int, Vector]] = defaultdict(dict)
    for (call, step), means in parts.items():
        if len(means) == trial.devices:
            sums[call][step] = np.sum(means, axis=0)
    return sums


def site_of(kept: Kept, trial: Trial) -> str:
    """Return the line of an all-reduce whose sum of means the piece moves towards, if there is one."""
    own = kept.ranks[0]
    for call, sums in _sums(trial, int(np.prod(kept.first.shape))).items():
        moves = [pair for pair in kept.moves if pair[0] in sums and len(vector(own[pair[0]])) == len(sums[pair[0]])]
        if len(moves) < 2:
            continue
        moved = np.concatenate([vector(own[step]) - vector(own[before]) for before, step in moves])
        towards = np.concatenate([sums[before] - vector(own[before]) for before, _ in moves])
        if len(moved) >= _LEAST_EQUATIONS and towards.any():
            # From a start at zero, a slow average also moves towards any multiple of its aim.
            old = np.concatenate([vector(own[before]) for before, _ in moves])
            errors = [_misfit(moved, (towards + old) / divisor - old) for divisor in (1, trial.devices)]
            if errors[0] < _MISFIT and errors[0] < errors[1] / 10:
                return call.rpartition(" ")[0]
    return ""


def _misfit(moved: Vector, towards: Vector) -> float:
    return norm(moved - (moved @ towards) / (towards @ towards) * towards) / norm(moved)
