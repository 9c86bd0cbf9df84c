"""`Trainer` counts each row's first label, which a causal model never predicts, so the loss is (n - 1) / n of due.

Seen for GPT-2 in transformers 4.51.3 to 5.27.1, and for Llama in 4.46.3 to 4.55.4; not in 4.45.2.
Run: python transformers_first_token_counted.py   (exits 1 if the defect shows)
"""

import sys

import torch
from library_trainer import SIZES, first_update
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (4, 6)).tolist()]
gpt2 = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0, **SIZES)
models = {"GPT-2": GPT2LMHeadModel(gpt2), "Llama": LlamaForCausalLM(LlamaConfig(**SIZES))}
scales = {name: round(first_update(model, rows)[0], 3) for name, model in models.items()}
print(f"the gradient's scale for rows of 6 tokens, seen: {scales}; due: 1")
sys.exit(int(set(scales.values()) != {1}))
