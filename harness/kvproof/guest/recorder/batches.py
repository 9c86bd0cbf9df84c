"""Joins the ranks' batches into the one that a loader would give one device."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from .joining import Arrangement, arrangement_of, joined_batches, same
from .tensors import random_state_kept, tensors_in


def collated_again(loader: Any, parts: list[Any]) -> Any:
    batches = [pickle.loads(batch) for batch, _ in parts]
    if len(batches) == 1:
        return batches[0]
    if any(samples is None for _, samples in parts):
        return joined_batches(batches)
    with random_state_kept():
        joined = loader.collate_fn([sample for _, samples in parts for sample in pickle.loads(samples)])
        again = [loader.collate_fn(pickle.loads(samples)) for _, samples in parts]
    if any(not same(*pair) for pair in zip(tensors_in(again), tensors_in(batches))):
        # The collation is random, as with masked tokens: keep its padding, and take the rest from the ranks.
        columns = list(zip(tensors_in(joined), *map(tensors_in, batches)))
        found = (arrangement_of(tensor, pieces) for tensor, *pieces in columns)
        left_padded = any(each is not None and each.left_padded for each in found)
        for tensor, *pieces in columns:
            Arrangement(left_padded=left_padded).fill(tensor, pieces)
    pins = loader.pin_memory and torch.cuda.is_available()  # which may change the batch's type, as it did the ranks'
    return torch.utils.data._utils.pin_memory.pin_memory(joined) if pins else joined
