"""Sees that a trainer trains, in the checks that leave its weights' values to other checks.

A loop that deals samples out and counts steps, and never updates, would pass them otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kvproof.checks.judges.compare import Array, show
from kvproof.checks.judges.timeline import Moment
from kvproof.guest.protocol import observations
from kvproof.guest.workload import FOREIGN_OFFSET
from kvproof.model.errors import CannotTell
from kvproof.model.finding import Finding
from kvproof.oracle.training import Update

_Weights = Mapping[str, Array]


def must_move(update: Update, name: str) -> bool:
    """Say whether a weight that stood still through this update would be wrong."""
    weight = update.weights[name]
    return bool((np.abs(weight.mid - update.before[name]) > weight.radius).any())


def _judge(update: Update, before: Sequence[_Weights], after: Sequence[_Weights], when: str) -> Finding | int:
    """Return the number of weights that had to move and did, over the replicas."""
    names = [name for name in update.weights if must_move(update, name)]
    for replica, (earlier, later) in enumerate(zip(before, after, strict=True)):
        for name in names:
            if name not in later or later[name].shape != update.before[name].shape:
                shape = update.before[name].shape
                raise CannotTell(f"the driver breaks the contract: weights() lacks {name!r} of shape {shape}")
            where, actual = f"{when}, weights of {name!r}, replica {replica}", show(later[name])
            if not np.isfinite(later[name]).all():
                return Finding("fail", "non-finite", f"{where}: they are not finite", where, actual, "finite values")
            if np.array_equal(later[name], earlier.get(name, ())):
                return Finding(
                    "fail",
                    "wrong-update",
                    f"{where}: nothing was trained",
                    where,
                    actual,
                    "a change",
                    "it did not move",
                )
    return len(names) * len(after)


def in_step(moment: Moment) -> Finding | int:
    """Judge one update of a fit against the weights that were observed before it."""
    update, after = moment.updates[0], moment.arrays("weights")
    before = replace(moment, step=moment.step - 1).arrays("weights") if moment.step else [update.before] * len(after)
    return _judge(update, before, after, f"step {update.number}")


def in_fit(moment: Moment, leg: str) -> Finding | int:
    """Judge a whole fit, or the `resumed` leg of one, against the weights that its trainer was built with."""
    start, update = replace(moment, step=0), moment.first_update
    assert update is not None
    if not any(start.actual(observations.served(leg), rank) for rank in range(moment.ranks)):
        return 0
    after, offset = start.arrays(observations.weights_after(leg)), FOREIGN_OFFSET if leg == "resumed" else 0
    before = {name: weight + offset for name, weight in update.before.items()}
    return _judge(update, [before] * len(after), after, "the end of the run")
