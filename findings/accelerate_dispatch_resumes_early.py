"""With `dispatch_batches`, `skip_first_batches(loader, n)` skips n batches in all, not n on each rank.

So a run that resumes in mid-epoch trains on samples again, and its ranks get other batches than they would have.
Seen in accelerate 1.16.0. Run: python accelerate_dispatch_resumes_early.py   (exits 1 if the defect shows)
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from library_job import on_ranks


def rests():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    return [batch.item() for batch in accelerator.skip_first_batches(loader, 2)], [batch.item() for batch in loader][2:]


seen, due = on_ranks(rests)
print(f"rank 0's samples after skipping 2 batches, seen: {seen}; due: {due}")
sys.exit(int(seen != due))
