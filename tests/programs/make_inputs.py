"""Writes a tiny language model and data for it into the current folder. It runs beside transformers."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [f"w{number}" for number in range(61)]

vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **SPECIAL).save_pretrained("model")

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=len(vocabulary), pad_token_id=0, eos_token_id=1, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("model")

chance = random.Random(0)
for name, columns in {"texts": ["text"], "pairs": ["prompt", "chosen", "rejected"], "prompts": ["prompt"]}.items():
    rows = [{key: " " + " ".join(chance.choices(WORDS, k=chance.randint(3, 12))) for key in columns} for _ in range(64)]
    Path(name).mkdir()
    Path(name, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(name, "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:13]))
Path("rewards.py").write_text("def variety(completions, **_):\n    return [len(set(each)) for each in completions]\n")
