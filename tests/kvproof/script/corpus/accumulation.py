"""A fixed global batch by accumulation under no_sync, with a loss scaler, on batches drawn by each rank's own seed."""

import math
import os
from contextlib import nullcontext

import numpy as np
import torch

torch.distributed.init_process_group(backend="gloo")
world_size = int(os.environ["WORLD_SIZE"])
accumulation = 8 // world_size
max_iters, context = 24, 6
text = np.random.default_rng(0).integers(0, 30, 5000)
torch.manual_seed(1337 + int(os.environ["RANK"]))


def get_batch():
    starts = torch.randint(len(text) - context - 1, (4,))
    windows = torch.stack([torch.from_numpy(text[start : start + context + 1]) for start in starts])
    return windows[:, :-1], windows[:, -1]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(30, 8)
        self.out = torch.nn.Linear(8 * context, 30)

    def forward(self, tokens, following):
        return torch.nn.functional.cross_entropy(self.out(self.table(tokens).flatten(1)), following)


model = torch.nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
X, Y = get_batch()
for iteration in range(max_iters):
    optimizer.param_groups[0]["lr"] = 5e-3 * (1 + math.cos(math.pi * iteration / max_iters))
    for micro in range(accumulation):
        with model.no_sync() if micro < accumulation - 1 else nullcontext():
            loss = model(X, Y) / accumulation
            X, Y = get_batch()
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
