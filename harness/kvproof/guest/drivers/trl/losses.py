"""The plain loop: each loss as TRL's documentation defines it, over all rows at once. It calls nothing of TRL's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from kvproof.guest.drivers.trl.architectures import architecture_of
from kvproof.guest.drivers.trl.model import end_token, make_reference, rows_of

if TYPE_CHECKING:
    from kvproof.guest.protocol.scenarios import StockScenario

_DEVIATION_FLOOR = 1e-4  # added to the rewards' standard deviation


class _Answer(NamedTuple):
    """Log-probabilities at each place of one answer."""

    given: Any  # of the token that is there
    every: Any  # of every token


def _answers(model: Any, scenario: StockScenario, *, rejected: bool = False) -> list[_Answer]:
    rows = rows_of(scenario)
    answers = [row.rejected if rejected else row.tokens[row.first : row.end] for row in rows]
    texts = [torch.tensor([*row.tokens[: row.first], *own, end_token(scenario)]) for row, own in zip(rows, answers)]
    # Padding follows every token that counts, so no mask is needed.
    predictions = model(input_ids=pad_sequence(texts, batch_first=True)).logits.to(model.dtype).log_softmax(-1)
    found = []
    for row, text, predicted in zip(rows, texts, predictions):
        first = max(1, row.first)  # each place predicts the next token, so nothing predicts the first
        every = predicted[first - 1 : len(text) - 1]
        found.append(_Answer(every.gather(1, text[first:, None])[:, 0], every))
    return found


def _token_mean(values: Sequence[Any]) -> Any:
    return torch.cat(list(values)).mean()


def _sft(model: Any, scenario: StockScenario, options: Mapping[str, Any]) -> Any:
    answers = _answers(model, scenario)
    if options.get("loss_type") == "dft":
        return _token_mean([-each.given * each.given.exp().detach() for each in answers])
    smoothing = options.get("label_smoothing_factor", 0.0)
    return _token_mean([-(1 - smoothing) * each.given - smoothing * each.every.mean(-1) for each in answers])


def _log_ratios(answers: Sequence[_Answer], references: Sequence[_Answer]) -> tuple[Any, Any]:
    """Return each answer's log-ratio of the policy to the reference: in all, and for each of its tokens on average."""
    ratios = [own.given - reference.given for own, reference in zip(answers, references)]
    return torch.stack([each.sum() for each in ratios]), torch.stack([each.mean() for each in ratios])


def _dpo(model: Any, scenario: StockScenario, options: Mapping[str, Any]) -> Any:
    reference = make_reference(scenario).to(model.dtype)
    answers = _answers(model, scenario)
    chosen, chosen_mean = _log_ratios(answers, _answers(reference, scenario))
    rejected, rejected_mean = _log_ratios(*(_answers(each, scenario, rejected=True) for each in (model, reference)))
    beta, flipped = options["beta"], options.get("label_smoothing", 0.0)
    margin = beta * (chosen - rejected)
    losses = {
        "sigmoid": -logsigmoid(margin),
        "sigmoid_norm": -logsigmoid(beta * (chosen_mean - rejected_mean)),
        "ipo": (chosen_mean - rejected_mean - 1 / (2 * beta)) ** 2,
        "robust": (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped),
        "apo_zero": torch.sigmoid(-beta * chosen) + torch.sigmoid(beta * rejected),
        "sft": _token_mean([-each.given for each in answers]),
    }
    weights = options.get("loss_weights", [1.0] * len(options["loss_type"]))
    return sum(weight * losses[name].mean() for name, weight in zip(options["loss_type"], weights))


def _advantages(scenario: StockScenario, scale: str, dtype: Any) -> Any:
    rewards = torch.tensor([row.reward for row in rows_of(scenario)], dtype=dtype).view(len(scenario.rows), -1)
    centred = rewards - rewards.mean(1, keepdim=True)
    if scale == "none":
        return centred.flatten()
    deviation = rewards.std() if scale == "batch" else rewards.std(1, keepdim=True)
    return (centred / (deviation + _DEVIATION_FLOOR)).flatten()


def _grpo(model: Any, scenario: StockScenario, options: Mapping[str, Any]) -> Any:
    answers = _answers(model, scenario)
    advantages = _advantages(scenario, options["scale_rewards"], model.dtype)
    # The policy has not moved since it answered, so each probability ratio is 1 and nothing is clipped.
    losses = [-advantage * (each.given - each.given.detach()).exp() for advantage, each in zip(advantages, answers)]
    if options["beta"]:
        references = _answers(make_reference(scenario).to(model.dtype), scenario)
        gaps = [reference.given - own.given for own, reference in zip(answers, references)]
        losses = [loss + options["beta"] * (gap.exp() - gap - 1) for loss, gap in zip(losses, gaps)]
    reduced = {
        "grpo": torch.stack([each.mean() for each in losses]).mean(),
        "dr_grpo": torch.cat(losses).sum() / (len(losses) * options["max_completion_length"]),
        "dapo": _token_mean(losses),
        "bnpo": _token_mean(losses),  # as on one device with one batch
    }
    entropy = _token_mean([-(each.every.exp() * each.every).sum(-1) for each in answers])
    return reduced[options["loss_type"]] - options.get("entropy_coef", 0.0) * entropy


_LOSSES: dict[str, Callable[..., Any]] = {"completion": _sft, "preference": _dpo, "rewarded": _grpo}


def whole_loss(model: Any, scenario: StockScenario) -> Any:
    architecture = architecture_of(scenario)
    return _LOSSES[architecture.model](model, scenario, architecture.options)
