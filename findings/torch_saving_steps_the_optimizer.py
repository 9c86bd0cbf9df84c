"""Asking `torch.distributed.checkpoint` for the state of a fresh optimizer makes that optimizer take a step.

The rate is zero for that step, but Adam counts it, so a checkpoint before the first update changes every update.
Seen in torch 2.13.0. Run: python torch_saving_steps_the_optimizer.py   (exits 1 if the defect shows)
"""

import sys

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict


def first_update(*, saved):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    if saved:
        get_state_dict(model, optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()
    return model.weight.item()


seen, due = first_update(saved=True), first_update(saved=False)
print(f"the weight after one update: seen {seen:.6f}, due {due:.6f}")
sys.exit(int(seen != due))
