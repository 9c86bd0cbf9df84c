"""On several ranks, a seeded run that resumes from `save_state` shuffles its next epoch as it did its first.

The checkpoint holds the global random state, and not the generator that `prepare` gives the sampler.
`use_seedable_sampler=True` avoids it. Seen in accelerate 1.16.0.
Run: python accelerate_resume_repeats_order.py   (exits 1 if the defect shows)
"""

import sys
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from library_job import on_ranks


def start():
    set_seed(0)
    accelerator = Accelerator(cpu=True)
    return accelerator, accelerator.prepare(torch.utils.data.DataLoader(range(16), shuffle=True))


def epoch(loader, number):
    loader.set_epoch(number)
    return [batch.item() for batch in loader]


def orders():
    accelerator, loader = start()
    first = epoch(loader, 0)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    due = epoch(loader, 1)
    accelerator, loader = start()
    accelerator.load_state(folder)
    return first, epoch(loader, 1), due


with tempfile.TemporaryDirectory() as folder:
    first, seen, due = on_ranks(orders)
print(f"rank 0's second epoch after resuming, seen: {seen}; due: {due}; the first epoch was: {first}")
sys.exit(int(seen != due))
