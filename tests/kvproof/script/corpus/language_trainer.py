"""The transformers Trainer on a small Llama, with a padding collator, accumulation and evaluation."""

import random

import torch
import transformers


def pad(features):
    rows = [torch.tensor(feature["input_ids"]) for feature in features]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


transformers.set_seed(1)
texts = [{"input_ids": random.choices(range(1, 32), k=random.randint(4, 12))} for _ in range(150)]
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
transformers.Trainer(
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)),
    transformers.TrainingArguments(
        "llama",
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        warmup_steps=3,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        save_total_limit=1,
    ),
    data_collator=pad,
    train_dataset=texts[:140],
    eval_dataset=texts[140:],
).train()
