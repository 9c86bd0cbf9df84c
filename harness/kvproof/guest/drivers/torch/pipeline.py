"""Cuts a model into stages, and runs them by the schedules of `torch.distributed.pipelining`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import pipelining
from torch.utils._pytree import tree_map

from kvproof.guest import Layout
from kvproof.guest.drivers.torch import release
from kvproof.guest.drivers.torch.model import Weights

# A tuning -> its class, and how a rank's stages lie: one alone, two in a loop over the ranks, or two in a V.
SCHEDULES = {
    "1f1b": ("Schedule1F1B", "single"),
    "gpipe": ("ScheduleGPipe", "single"),
    "interleaved": ("ScheduleInterleaved1F1B", "loop"),
    "looped_bfs": ("ScheduleLoopedBFS", "loop"),
    "zero_bubble": ("ScheduleInterleavedZeroBubble", "loop"),
    "zbv": ("ScheduleZBVZeroBubble", "v"),
    "dualpipev": ("ScheduleDualPipeV", "v"),
}
TUNINGS = tuple(SCHEDULES)[1:]


class Stage(torch.nn.Module):
    """Some of a model's layers, under the names that they have in the whole."""

    def __init__(self, model: Weights, numbers: Sequence[int]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleDict({str(number): model.layers[number] for number in numbers})
        self._through = model.through

    def forward(self, x: Any, routes: Any = None, **batch: Any) -> Any:
        batch = batch if routes is None else {"texts": {"routes": routes}}
        for number in self.layers:
            x = self._through(int(number), x, batch)
        return x.clone()  # a split backward pass refuses a view, which a DTensor's local tensor is


class Pipeline:
    """One rank's part in it."""

    def __init__(self, layout: Layout, rank: int, tunings: Collection[str], layers: int) -> None:
        self._schedule, shape = SCHEDULES[next((name for name in SCHEDULES if name in tunings), "1f1b")]
        ranks, own = layout.pipeline, layout.index(rank, "pipeline")
        self.places: list[int] = {"single": list(range(ranks)), "loop": [*range(ranks)] * 2}.get(
            shape, [*range(ranks), *reversed(range(ranks))]
        )  # the rank of each stage
        ends = [-(-layers * stage // len(self.places)) for stage in range(len(self.places) + 1)]
        self._layers = [range(first, end) for first, end in zip(ends, ends[1:])]
        self.own = {stage: self._layers[stage] for stage, place in enumerate(self.places) if place == own}
        self._single, self._built = shape == "single", (0, None)

    def place_of(self, layer: int) -> int:
        return next(place for place, layers in zip(self.places, self._layers) if layer in layers)

    def start(self, stages: Sequence[Any], group: Any, device: Any, *, pieces: int, scales: bool) -> None:
        self._modules, self._group, self._device, self._pieces, self._scales = stages, group, device, pieces, scales

    def _schedule_for(self, samples: int) -> Any:
        """A schedule is bound to the shapes that it first saw."""
        if self._built[0] != samples:
            stages = [
                pipelining.PipelineStage(module, number, len(self.places), self._device, group=self._group)
                for number, module in zip(self.own, self._modules)
            ]
            make = release.method(pipelining.schedules, self._schedule)
            options = {} if self._scales else {"scale_grads": False}
            self._built = samples, make(stages[0] if self._single else stages, self._pieces, self._loss, **options)
        return self._built[1]

    def _loss(self, outputs: Any, rows: Any) -> Any:
        loss = self._share(outputs, tree_map(lambda each: each[rows], self._batch))
        return loss * self._pieces if self._scales else loss

    def run(self, x: Any, batch: Mapping[str, Any], share: Callable[..., Any], *, learns: bool) -> float | None:
        """Return the sum of the pieces' shares of the loss, on the last stage's rank."""
        self._batch, self._share = batch, share
        losses: list[Any] = []
        schedule = self._schedule_for(len(x))
        last = {"target": torch.arange(len(x), device=x.device), "losses": losses}
        has_last = len(self.places) - 1 in self.own
        keywords = {"routes": batch["texts"]["routes"]} if "texts" in batch else batch  # plain, as a mask is, or nested
        (schedule.step if learns else schedule.eval)(*[x] * (0 in self.own), **(last if has_last else {}), **keywords)
        return sum(each.item() for each in losses) / (self._pieces if self._scales else 1) if has_last else None
