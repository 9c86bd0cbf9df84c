"""Hands a scenario's rows to one of TRL's trainers as texts, so that its own tokenizing, masking and padding run."""

from __future__ import annotations

import os
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from safetensors.torch import save_file
from transformers import PrinterCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, pack_dataset

from kvproof.guest import Unobservable, World
from kvproof.guest.drivers.transformers.arguments import make_arguments
from kvproof.guest.drivers.trl.architectures import architecture_of
from kvproof.guest.drivers.trl.model import end_token, make_policy, make_reference, make_tokenizer, rows_of, text_of

if TYPE_CHECKING:
    from kvproof.guest.protocol.scenarios import Row, StockScenario

_OPTIONS = {
    "bf16": False,
    "max_grad_norm": 0.0,  # the default clip would hide a wrong scale
    "optim": "sgd",
    "learning_rate": 0.0,  # so that several updates take their gradients at the same weights
    "logging_steps": 1,
}
_IN_ORDER = {"train_sampling_strategy": "sequential"}


def _prompt(row: Row) -> str:
    return text_of(row.tokens[: row.first])


def _answer(row: Row) -> str:
    return text_of(row.tokens[row.first : row.end])


def _pack_length(rows: list[Row], packs: int) -> int:
    """Return the least `max_length` at which TRL makes so many packs of these rows, and cuts none short."""
    lengths = [row.end + 1 for row in rows]  # with the end token
    texts = Dataset.from_dict({"input_ids": [[0] * length for length in lengths]})
    for length in range(max(*lengths, -(-sum(lengths) // packs)), sum(lengths) + 1):
        if len(pack_dataset(texts, length)) == packs:
            return length
    raise Unobservable(f"at no `max_length` do these rows fill the {packs} packs of one update")


def _sft(world: World, scenario: StockScenario, options: dict[str, Any], folder: str) -> Any:
    rows = rows_of(scenario)
    if any(row.first for row in rows):
        examples = [{"prompt": _prompt(row), "completion": _answer(row)} for row in rows]
    else:
        examples = [{"text": _answer(row)} for row in rows]
    if options.get("packing"):
        options.update(per_device_train_batch_size=1, max_length=_pack_length(rows, sum(map(len, scenario.rows))))
    return SFTTrainer(
        make_policy(scenario),
        args=make_arguments(SFTConfig, world, **_IN_ORDER, **options),
        train_dataset=Dataset.from_list(examples),
        processing_class=make_tokenizer(scenario),
    )


def _dpo(world: World, scenario: StockScenario, options: dict[str, Any], folder: str) -> Any:
    rows = rows_of(scenario)
    examples = [{"prompt": _prompt(row), "chosen": _answer(row), "rejected": text_of(row.rejected)} for row in rows]
    return DPOTrainer(
        make_policy(scenario),
        ref_model=make_reference(scenario),
        args=make_arguments(DPOConfig, world, **_IN_ORDER, **options),
        train_dataset=Dataset.from_list(examples),
        processing_class=make_tokenizer(scenario),
    )


def _grpo(world: World, scenario: StockScenario, options: dict[str, Any], folder: str) -> Any:
    groups = [[row for batch in batches for row in batch] for batches in scenario.rows]

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        """Answer with the scenario's rows. A prompt is its group's number, and its copies may lie on several ranks."""
        before = world.rank * len(prompts)
        rows = [groups[int(prompt)][(before + at) % len(groups[0])] for at, prompt in enumerate(prompts)]
        return {
            "prompt_ids": [list(row.tokens[: row.first]) for row in rows],
            "completion_ids": [[*row.tokens[row.first : row.end], end_token(scenario)] for row in rows],
            "logprobs": None,
            "earned": [row.reward for row in rows],
        }

    def reward(earned: list[float], **_: Any) -> list[float]:
        return earned

    policy = make_policy(scenario)
    if options["beta"]:  # the trainer loads its reference from where the policy says that it came from
        policy.config.architectures = [type(policy).__name__]
        policy.config.save_pretrained(folder)  # the model's own `save_pretrained` writes on rank 0 alone
        save_file(make_reference(scenario).state_dict(), os.path.join(folder, "model.safetensors"))
        policy.config.name_or_path = folder
    return GRPOTrainer(
        policy,
        reward_funcs=reward,
        args=make_arguments(GRPOConfig, world, num_generations=len(groups[0]), shuffle_dataset=False, **options),
        train_dataset=Dataset.from_dict({"prompt": [str(number) for number in range(len(groups))]}),
        processing_class=make_tokenizer(scenario),
        rollout_func=rollout,
    )


_TRAINERS: dict[str, Callable[..., Any]] = {"completion": _sft, "preference": _dpo, "rewarded": _grpo}


def make_trainer(world: World, scenario: StockScenario, folder: str) -> Any:
    """Return a trainer whose `train()` goes once over the scenario's rows. `folder` is this rank's to write in."""
    architecture, passes = architecture_of(scenario), len(scenario.rows)
    sizes = {len(batch) for batches in scenario.rows for batch in batches}
    if len(sizes) > 1:
        raise Unobservable("TRL's samplers give every batch the same number of rows")
    options = {**_OPTIONS, "per_device_train_batch_size": sizes.pop(), **deepcopy(architecture.options)}
    if architecture.update_each_pass:
        options.update(max_steps=passes, steps_per_generation=passes)
    else:
        options.update(max_steps=1, gradient_accumulation_steps=passes)
    trainer = _TRAINERS[architecture.model](world, scenario, options, folder)
    trainer.remove_callback(PrinterCallback)
    return trainer
