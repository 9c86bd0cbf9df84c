"""`gather_for_metrics` keeps the padding of a sharded `IterableDataset`, although the data set has a length.

It takes the length from the rank's padded shard. Seen in accelerate 1.16.0, with `dispatch_batches=False`.
Run: python accelerate_stream_metrics.py   (exits 1 if the defect shows)
"""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from library_job import on_ranks


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(len(self)))

    def __len__(self):
        return 9


def evaluate():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    loader = accelerator.prepare(torch.utils.data.DataLoader(Numbers(), batch_size=2))
    return [number for batch in loader for number in accelerator.gather_for_metrics(batch).tolist()]


seen, due = on_ranks(evaluate), list(range(9))
print(f"samples seen: {seen}; due: {due}")
sys.exit(int(seen != due))
