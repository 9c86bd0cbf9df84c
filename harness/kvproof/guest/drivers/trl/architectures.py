"""The trainers and losses that are checked. `options` go to TRL's config, and tell the plain loop which loss to take.

Every option that the loss depends on is given, since TRL's defaults change between releases.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kvproof.guest.protocol.scenarios import StockModel, StockScenario


class Architecture(NamedTuple):
    model: StockModel
    options: dict[str, Any]
    update_each_pass: bool = False  # so that one generation feeds several updates


def _sft(**options: Any) -> Architecture:
    return Architecture("completion", options)


def _dpo(*losses: str, **options: Any) -> Architecture:
    return Architecture("preference", {"loss_type": list(losses), "beta": 0.25, **options})


def _grpo(loss: str, **options: Any) -> Architecture:
    usual = {"beta": 0.0, "scale_rewards": "group", "max_completion_length": 32}
    return Architecture("rewarded", {"loss_type": loss, **usual, **options})


ARCHITECTURES = {
    "sft": _sft(),
    "sft-padding-free": _sft(padding_free=True, max_length=None),
    "sft-packing": _sft(packing=True),
    "sft-dft": _sft(loss_type="dft"),
    "sft-label-smoothing": _sft(label_smoothing_factor=0.25),
    "dpo": _dpo("sigmoid"),
    "dpo-precomputed": _dpo("sigmoid", precompute_ref_log_probs=True),
    "dpo-ipo": _dpo("ipo"),
    "dpo-mixed": _dpo("robust", "sigmoid_norm", "apo_zero", loss_weights=[0.5, 2.0, 1.0], label_smoothing=0.125),
    "dpo-sft": _dpo("sft"),
    # A group's advantages add up to zero, and so would this loss without its KL penalty.
    "grpo": _grpo("grpo", beta=1.0, use_bias_correction_kl=False),
    "grpo-dapo": _grpo("dapo"),
    "grpo-dapo-short-generation": _grpo("dapo", steps_per_generation=1),
    "grpo-dr": _grpo("dr_grpo", scale_rewards="none"),
    "grpo-dr-long-generation": _grpo("dr_grpo", scale_rewards="batch")._replace(update_each_pass=True),
    "grpo-bnpo": _grpo("bnpo"),
    "grpo-entropy": _grpo("dapo", entropy_coef=0.25),
}


def architecture_of(scenario: StockScenario) -> Architecture:
    return ARCHITECTURES[scenario.architecture or "sft"]
