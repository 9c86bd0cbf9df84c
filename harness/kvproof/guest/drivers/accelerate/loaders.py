"""The other ways in which accelerate brings batches to the ranks. Each is a separate piece of its code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import accelerate
from torch.utils.data import DataLoader, IterableDataset

from kvproof.guest import Dataset, Setup, Unobservable, Window, World
from kvproof.guest.drivers.accelerate.trainer import AccelerateTrainer
from kvproof.guest.drivers.on_torch.trainer import only_batch, own_batches, sampled


class Split(AccelerateTrainer):
    """The loader's batch is the global one, and each rank takes a slice. The sampler is accelerate's seedable one."""

    def __init__(self, world: World, setup: Setup) -> None:
        super().__init__(world, setup)
        accelerate.utils.set_seed(0)  # the seedable sampler asks for it, and synchronises no seed itself

    def loader_options(self) -> dict[str, Any]:
        return {"split_batches": True, "use_seedable_sampler": True}

    def window_loader(self, windows: list[Window]) -> Any:
        given = super().window_loader(windows)
        return DataLoader(given.dataset, batch_size=self.world.ranks, collate_fn=given.collate_fn)

    def sample_loader(self, dataset: Dataset) -> Any:
        return sampled(dataset, batch_size=dataset.batch_size * self.world.ranks)


class Dispatch(AccelerateTrainer):
    """Rank 0 reads every batch, and sends the others theirs."""

    def loader_options(self) -> dict[str, Any]:
        return {"dispatch_batches": True}

    def window_loader(self, windows: list[Window]) -> Any:
        by_rank = accelerate.utils.gather_object([own_batches(windows, copies=1)])
        batches = [batch for turn in zip(*by_rank) for batch in turn]
        return DataLoader(batches, collate_fn=only_batch)


class _Items(IterableDataset):
    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Stream(AccelerateTrainer):
    """Every rank reads all of an `IterableDataset`, and keeps its own share."""

    def loader_options(self) -> dict[str, Any]:
        return {"dispatch_batches": False}

    def window_loader(self, windows: list[Window]) -> Any:
        given = super().window_loader(windows)
        return DataLoader(_Items(given.dataset), collate_fn=given.collate_fn)

    def sample_loader(self, dataset: Dataset) -> Any:
        if dataset.shuffle:
            raise Unobservable("a loader cannot shuffle a stream")
        return sampled(dataset, dataset=_Items(range(dataset.samples)))
