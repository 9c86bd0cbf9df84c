"""All that runs in a target's interpreter. A driver imports the names below, and nothing else of kvproof.

This package needs only Python 3.7 and numpy 1.14. docs/drivers.md is the guide to writing a driver.
"""

from kvproof.guest.contract import Driver, KVStore, Stock, Store, Trainer, Unobservable, World
from kvproof.guest.workload import Batch, Dataset, Setup, Window

__all__ = [
    "Batch",
    "Dataset",
    "Driver",
    "KVStore",
    "Setup",
    "Stock",
    "Store",
    "Trainer",
    "Unobservable",
    "Window",
    "World",
]
