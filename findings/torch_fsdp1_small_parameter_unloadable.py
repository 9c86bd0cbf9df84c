"""A distributed checkpoint of FSDP1 does not load if a device gets none of a parameter's rows.

That is so with fewer rows than devices, and also with 4 rows on 3, which are dealt out as 2, 2 and 0.

Seen in torch 2.13.0. Run: python torch_fsdp1_small_parameter_unloadable.py   (exits 1 if the defect shows)
"""

import tempfile

import torch
from gloo_job import show
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel


def outcome(rank):
    layer = torch.nn.Linear(1, 4, bias=False)
    model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters())
    for call in (checkpoint.save, checkpoint.load):
        try:
            call(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        except checkpoint.CheckpointException as error:
            return str(error).strip().splitlines()[-1]
    return "loaded"


with tempfile.TemporaryDirectory() as folder:
    show("saving and loading a weight of 4 rows", outcome, "loaded", ranks=3)
