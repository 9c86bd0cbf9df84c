"""With under half as many samples as ranks, `dispatch_batches` pads too little, and a rank gets an empty batch.

The mean loss of that batch is NaN. Seen in accelerate 1.16.0.
Run: python accelerate_dispatch_empty_batch.py   (exits 1 if the defect shows)
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from library_job import on_ranks


def batch_sizes():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    return gather_object([len(batch) for batch in accelerator.prepare(torch.utils.data.DataLoader(range(1)))])


sizes = on_ranks(batch_sizes, ranks=3)
print(f"each rank's batch size, seen: {sizes}; due: [1, 1, 1]")
sys.exit(int(sizes != [1, 1, 1]))
