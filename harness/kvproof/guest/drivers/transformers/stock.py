"""Tiny models of transformers' own classes under `Trainer`, whose scaling of the loss depends on the class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import cross_entropy
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

from kvproof.guest import Stock, Unobservable
from kvproof.guest.drivers.torch.model import card_of, to_numpy
from kvproof.guest.drivers.transformers.arguments import make_trainer

if TYPE_CHECKING:
    from typing import Literal

    from kvproof.guest.protocol.scenarios import Row
    from kvproof.guest.recipes import Array

ARCHITECTURES: dict[str, Literal["classifier", "causal"]] = {"gpt2": "causal", "label-smoothing": "causal"}
_IGNORED = -100
_SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gradients_of(model: Any) -> dict[str, Array]:
    return {name: to_numpy(each.grad) for name, each in model.named_parameters() if each.grad is not None}


class TransformersStock(Stock):
    def _rows(self) -> list[Row]:
        """Return the rows in the order in which Trainer's sampler deals them out: by pass, then by replica."""
        return [row for batches in self.scenario.rows for batch in batches for row in batch]

    def _smoothing(self) -> float:
        return 0.25 if self.scenario.architecture == "label-smoothing" else 0.0

    def _model(self) -> Any:
        torch.manual_seed(self.scenario.seed)
        rows = self._rows()
        sizes = {
            "vocab_size": self.scenario.vocabulary,
            "max_position_embeddings": max(len(row.tokens) for row in rows),
            "initializer_range": 0.5,  # with the usual 0.02, every token of so small a model has the same loss
            **_SIZES,
        }
        if self.scenario.architecture == "gpt2":
            dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **dropouts, **sizes))
        if self.scenario.model == "causal":
            return LlamaForCausalLM(LlamaConfig(**sizes))
        classes = max(2, 1 + max(row.label for row in rows))
        config = BertConfig(num_labels=classes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
        return BertForSequenceClassification(config)

    def _example(self, row: Row) -> dict[str, Any]:
        tokens = list(row.tokens)
        if self.scenario.model == "classifier":
            return {"input_ids": tokens, "labels": row.label}
        return {
            "input_ids": tokens,
            "attention_mask": [int(place < row.end) for place in range(len(tokens))],
            "labels": [token if row.first <= place < row.end else _IGNORED for place, token in enumerate(tokens)],
        }

    def update(self) -> tuple[dict[str, Array], float]:
        sizes = {len(batch) for batches in self.scenario.rows for batch in batches}
        if len(sizes) > 1:
            raise Unobservable("Trainer's sampler gives every batch the same number of rows")
        model, gradients = self._model(), {}
        options = {
            "per_device_train_batch_size": sizes.pop(),
            "gradient_accumulation_steps": len(self.scenario.rows),
            "label_smoothing_factor": self._smoothing(),
            "max_steps": 1,
            "logging_steps": 1,
            "max_grad_norm": 0.0,  # the default clip would hide a wrong scale
        }
        examples = [self._example(row) for row in self._rows()]
        trainer = make_trainer(self.world, options, shuffle=False, model=model, train_dataset=examples)
        trainer.create_optimizer().register_step_pre_hook(lambda *_: gradients.update(gradients_of(model)))
        loss = trainer.train().training_loss  # what it logged, before some releases round it
        self._card = card_of(model.device)
        return gradients, loss

    def gpus_used(self) -> list[int | None]:
        return [self._card]

    def plain(self, dtype: str) -> tuple[dict[str, Array], float]:
        model = self._model().to(getattr(torch, dtype))
        examples = [self._example(row) for row in self._rows()]
        batch = {name: torch.tensor([example[name] for example in examples]) for name in examples[0]}
        labels = batch["labels"]
        # Padding follows every token that counts, so no mask is needed. Some releases cannot build one in float64.
        logits = model(input_ids=batch["input_ids"]).logits.to(
            model.dtype
        )  # some releases return float32 whatever the model has
        if self.scenario.model == "causal":  # each place predicts the next token
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        loss = cross_entropy(logits, labels, ignore_index=_IGNORED, label_smoothing=self._smoothing())
        loss.backward()
        return gradients_of(model), float(loss.detach())
