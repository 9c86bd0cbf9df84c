import pytest

from kvproof.checks.judges.data import judge_position
from kvproof.guest.protocol.training_scenario import Fit, Refit
from kvproof.model.errors import CannotTell

# Two epochs of two replicas. With two batches to an update, each epoch ends on a short window.
WHOLE = [[[[0], [2], [4]], [[1], [3], [5]]], [[[5], [3], [1]], [[4], [2], [0]]]]
FIT = Fit(6, 1, epochs=2, accumulation=2)


@pytest.mark.parametrize(
    ("resumed", "where", "pattern"),
    [
        ([[[[1]], [[0]]]], None, None),
        (WHOLE, "batch 1", "the data started again from the beginning"),
        (WHOLE[1:], "batch 1", "2 batch(es) of each replica were served again"),
        ([[[], []]], "batch 1", "1 batch(es) of each replica were passed over"),
        ([[[[1]], [[2]]]], "batch 1", "the place is right, and the order is another"),
        ([[[[1], [3]], [[0]]]], "batch 2", ""),
    ],
)
def test_a_resumed_run_owes_what_came_after_the_checkpoint(resumed, where, pattern):
    finding = judge_position(WHOLE, resumed, Refit(FIT, after=3))
    assert (finding and (finding.where[:7], finding.pattern)) == (where and (where, pattern))


def test_a_checkpoint_at_the_very_end_proves_nothing():
    with pytest.raises(CannotTell, match="no batch is left"):
        judge_position(WHOLE, [[[], []]], Refit(FIT, after=4))
