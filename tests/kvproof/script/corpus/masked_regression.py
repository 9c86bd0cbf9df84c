"""No DataLoader: each rank draws masked rows with numpy, and the loss is divided by the count of all ranks."""

import numpy as np
import torch
import torch.distributed as td


def train(rank, size):
    rng = np.random.default_rng([9, rank])
    torch.manual_seed(9)
    lstm, readout = torch.nn.LSTM(3, 8, num_layers=2, dropout=0.2, batch_first=True), torch.nn.Linear(8, 1)
    parameters = [*lstm.parameters(), *readout.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.5)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + (size - 1) * min(1, step / 10))
    for _ in range(40):
        series = torch.tensor(rng.normal(size=(6, 7, 3)), dtype=torch.float32)
        mask = torch.tensor(np.arange(7) < rng.integers(2, 8, size=(6, 1)))
        total = mask.sum()
        td.all_reduce(total)
        errors = readout(lstm(series)[0]).squeeze(2) - series.sum(2)
        ((errors.square() * mask).sum() / total).backward()
        flat = torch.cat([parameter.grad.flatten() for parameter in parameters])
        td.all_reduce(flat)
        for parameter, part in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
            parameter.grad.copy_(part.view_as(parameter))
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()


td.init_process_group("gloo")
train(td.get_rank(), td.get_world_size())
