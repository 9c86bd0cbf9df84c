"""A small transformer on padded sequences, whose loss is divided by the token count of all ranks."""

import sys

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, MIXED = 40, "--bf16" in sys.argv


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0))


def collate(rows):
    tokens = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return {"tokens": tokens, "labels": pad_sequence([row[1:] for row in rows], True, -100)}


dist.init_process_group("gloo")
torch.manual_seed(3)
sentences = [torch.randint(1, VOCABULARY, (int(length),)) for length in torch.randint(3, 14, (96,))]
loader = DataLoader(sentences, batch_size=4, sampler=DistributedSampler(sentences), collate_fn=collate)
model = nn.parallel.DistributedDataParallel(Tagger())
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        labels = batch["labels"].flatten()
        count = (labels != -100).sum()
        dist.all_reduce(count)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=MIXED):
            logits = model(batch["tokens"]).flatten(0, 1)
            loss = F.cross_entropy(logits, labels, reduction="sum") * dist.get_world_size() / count
        loss.backward()
        optimizer.step()
        model.zero_grad()
