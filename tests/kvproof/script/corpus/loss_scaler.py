"""A masked mean in float16, with a loss scaler that starts so high that its first steps overflow."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs, targets, labelled = torch.randn(256, 4), torch.randn(256, 1), torch.ones(256, 1)
data = TensorDataset(inputs, targets, labelled)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)

for x, y, mask in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
    with torch.autocast("cpu", torch.float16):
        predicted = model(x)
    loss = ((predicted.float() - y).square() * mask).sum() / mask.sum()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
