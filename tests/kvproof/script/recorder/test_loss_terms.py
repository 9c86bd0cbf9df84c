"""A mean shows its count by the values of its gradients, however it is written."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from kvproof.guest.recorder.loss_terms import LossTerms

CLASSES = torch.tensor([0, 2, -100, 1, -100, 1, 0])
KNOWN = CLASSES >= 0


class Following(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.terms, self.found = LossTerms(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch._C._current_graph_task_id() < 0:
            self.terms.outside_autograd(result)
        elif term := self.terms.follow(args, result):
            self.found.append(term)
        return result


def terms_of(loss):
    torch.manual_seed(0)
    value = loss(torch.randn(7, 3, requires_grad=True) * 2)
    with Following() as mode:
        value.backward()
    return mode.found


def each(scores):
    return functional.cross_entropy(scores, CLASSES, reduction="none")


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores: functional.cross_entropy(scores, CLASSES),
        lambda scores: functional.cross_entropy(scores, CLASSES, torch.ones(3)),
        lambda scores: each(scores)[KNOWN].mean(),
        lambda scores: (each(scores) * KNOWN).sum() / KNOWN.sum(),
        lambda scores: each(scores) @ (KNOWN / KNOWN.sum()),
        lambda scores: -scores.log_softmax(1)[KNOWN, CLASSES[KNOWN]].sum() / 5,
        lambda scores: scores.square().mean().sqrt() + functional.cross_entropy(scores, CLASSES),
    ],
)
def test_a_mean_over_five_targets_weighs_each_a_fifth(loss):
    assert (5, pytest.approx(0.2)) in [(term.nonzero, term.weight) for term in terms_of(loss) if not term.distance]


def test_class_weights_add_up_to_one_and_have_no_one_size():
    first = terms_of(lambda scores: functional.cross_entropy(scores, CLASSES, torch.tensor([1.0, 2.0, 5.0])))[0]
    assert (first.distance, first.from_scalar, first.total) == (1, True, pytest.approx(1))


def test_a_deep_model_is_followed_only_a_few_operators():
    def deep(scores):
        for _ in range(100):
            scores = scores.sin()
        return scores.mean()

    assert 2 < len(terms_of(deep)) < 12
