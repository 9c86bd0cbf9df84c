"""A tiny Llama, its reference model, and a tokenizer with a word for each token of a scenario."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tokenizers
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

if TYPE_CHECKING:
    from kvproof.guest.protocol.scenarios import Row, StockScenario

_SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def rows_of(scenario: StockScenario) -> list[Row]:
    """Return the rows in the order in which the trainers' samplers deal them out: by pass, then by replica."""
    return [row for batches in scenario.rows for batch in batches for row in batch]


def end_token(scenario: StockScenario) -> int:
    """Return the token that ends every answer. It follows the scenario's own, and the padding token follows it."""
    return scenario.vocabulary


def text_of(tokens: Sequence[int]) -> str:
    return "".join(f"w{token} " for token in tokens)


def make_tokenizer(scenario: StockScenario) -> Any:
    words = [*text_of(range(scenario.vocabulary)).split(), "<end>", "<pad>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>")


def make_policy(scenario: StockScenario) -> Any:
    torch.manual_seed(scenario.seed)
    end = end_token(scenario)
    special = {"vocab_size": end + 2, "bos_token_id": None, "eos_token_id": end, "pad_token_id": end + 1}
    # With the usual range of 0.02, every token of so small a model has the same loss.
    return LlamaForCausalLM(LlamaConfig(initializer_range=0.5, **special, **_SIZES))


def make_reference(scenario: StockScenario) -> Any:
    """Return the policy as it might have been some updates ago. Were the two equal, every log-ratio would be zero."""
    model = make_policy(scenario).requires_grad_(False)
    model.lm_head.weight += 0.25 * torch.randn_like(model.lm_head.weight)
    return model
