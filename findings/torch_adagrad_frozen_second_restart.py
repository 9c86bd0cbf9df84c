"""With Adagrad and a frozen parameter, a checkpoint that a resumed run saves does not load.

Adagrad starts with state for every parameter. `set_state_dict` drops that of the frozen ones, which the next new
optimizer then asks for.

Seen in torch 2.13.0. Run: python torch_adagrad_frozen_second_restart.py   (exits 1 if the defect shows)
"""

import tempfile

import torch
from gloo_job import show
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def state_of(model, optimizer):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


def outcome(rank):
    for run in range(3):
        model = torch.nn.Linear(1, 1)
        model.bias.requires_grad_(False)
        optimizer = torch.optim.Adagrad(model.parameters())
        if run:
            try:
                checkpoint.load(state := state_of(model, optimizer), checkpoint_id=f"{folder}/{run - 1}")
            except checkpoint.CheckpointException as error:
                return f"restart {run}: {str(error).strip().splitlines()[-1]}"
            set_state_dict(model, optimizer, **state)
        checkpoint.save(state_of(model, optimizer), checkpoint_id=f"{folder}/{run}")
    return "loaded"


with tempfile.TemporaryDirectory() as folder:
    show("two restarts", outcome, "loaded", ranks=1)
