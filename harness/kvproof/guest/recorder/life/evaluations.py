"""Logs each evaluation: its samples, what the model made of them, and the numbers that the script then gave out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import Subset

from kvproof.guest.protocol.epochs import LoaderBatch
from kvproof.guest.protocol.life import Evaluation, EvaluationBegins

from .. import source_lines
from ..epoch_listing import length_of
from ..loader_pass import LoaderPass, Parcel
from ..loaders import Loaders
from ..observer import Observer
from ..substitution import telling_input
from ..tensors import digest, local, row_digests, tensors_in
from .calls import Calls
from .evaluated_weights import EvaluatedWeights
from .figures import Figures
from .snapshots import generator_states

_MOST_SAMPLES = 1 << 17
_MOST_KINDS, _MOST_OF_A_KIND = 4, 3  # of evaluations that are logged, by the lines that lead to them


def _keys(epoch: LoaderPass, parcel: Parcel) -> list[int]:
    if epoch.streams or len(epoch.indices) < epoch.batches:
        return parcel.digests
    dataset, given = epoch.loader.dataset, epoch.indices[epoch.batches - 1]
    given = given.tolist() if hasattr(given, "tolist") else given
    keys = list(given) if isinstance(given, (list, range)) else [given]
    while isinstance(dataset, Subset) and all(isinstance(key, int) for key in keys):
        keys, dataset = [int(dataset.indices[key]) for key in keys], dataset.dataset
    length = length_of(dataset)
    return [hash((length, key)) >> 8 if isinstance(key, int) else digest(key) for key in keys]


class Evaluations:
    def __init__(self, observer: Observer, calls: Calls, loaders: Loaders, figures: Figures) -> None:
        self._observer, self._figures = observer, figures
        self._weights = EvaluatedWeights(observer)
        self._unsettle = observer.plan.life.unsettled
        self._kinds: dict[object, int] = {}  # how many of each have begun
        self._lines: set[object] = set()  # from which any evaluation has called a model
        self._is_evaluating = False
        self._current: Evaluation | None = None
        self._first: type | None = None  # the kind of model that the current one called first
        self._passes: list[LoaderPass] = []  # that have served it
        self._waiting: list[tuple[LoaderPass, list[int], list[int]]] = []  # batches that no call has followed yet
        self._places: set[object] = set()  # from which it has called a model, since its data or weights changed
        self._generators: list[int] = []
        calls.around_evaluation = self._call
        calls.before_training.append(self._before_training)
        loaders.before_batch.append(self._before_batch)
        loaders.on_batch.append(self._note_batch)

    def _note_batch(self, epoch: LoaderPass, parcel: Parcel, event: LoaderBatch) -> None:
        keys = _keys(epoch, parcel)
        if not epoch.evaluates:
            event.keys = keys
        if not epoch.trains:
            self._waiting = [*self._waiting[-16:], (epoch, parcel.digests, keys)]

    def _before_training(self) -> None:
        self._waiting, self._is_evaluating = [], False
        self.wind_up()
        if self._unsettle:
            self._unsettle = False
            with self._observer.tape.paused():
                self._weights.unsettle()

    def wind_up(self) -> None:
        if self._current is None:
            return
        event, self._current = self._current, None
        event.figures, event.lacking = self._figures.end(), self._weights.lacking
        event.cut |= any(epoch.cut for epoch in self._passes)
        with self._observer.tape.paused():
            self._weights.end()
        self._observer.channel.send(event)

    def _begin(self, module: Module, kind: object) -> Evaluation | None:
        self._observer.channel.send(EvaluationBegins(source_lines.site()))
        count = self._kinds[kind] = self._kinds.get(kind, 0) + 1
        number = list(self._kinds).index(kind)
        if count > _MOST_OF_A_KIND or number >= _MOST_KINDS:
            return None
        name = f"{number}.{count - 1}"
        self._first, self._passes, self._places = type(module), [], set()
        self._figures.begin()
        self._weights.begin(name)
        return Evaluation(source_lines.site(), name, buffers=digest([local(each) for each in module.buffers()]))

    def _before_batch(self, epoch: LoaderPass) -> None:
        if self._current and epoch in self._passes:
            self._figures.before_call(continues=True)

    def _call(self, call: Callable[[], Any], module: Module, arguments: Any) -> Any:
        kind = tuple(map(source_lines.place, source_lines.users_frames()))
        # A final test may follow straight on an evaluation that is one too many of its kind.
        if not self._is_evaluating or not (self._current or kind in self._lines):
            self._is_evaluating, self._current = True, self._begin(module, kind)
        self._lines.add(kind)
        event = self._current
        if event is None:
            return call()
        with self._observer.tape.paused():
            is_new = self._take_batches(event) | self._weights.before_call(module)
            first = telling_input(arguments)
            rows = row_digests(first) if first is not None and type(module) is self._first else []
        place = tuple((id(frame.f_code), frame.f_lineno) for frame in source_lines.frames())
        self._places = set() if is_new else self._places
        self._figures.before_call(continues=place in self._places)
        before = generator_states()
        event.drew |= bool(self._places) and before != self._generators
        self._places.add(place)
        output = call()
        self._generators = generator_states()
        event.drew |= before != self._generators
        if first is not None and rows:
            with self._observer.tape.paused():
                _note_rows(event, rows, first.numel() // len(rows), output)
        return output

    def _take_batches(self, event: Evaluation) -> bool:
        """Return whether another pass over a loader has begun."""
        known = len(self._passes)
        for epoch, digests, keys in self._waiting:
            if epoch not in self._passes:
                self._passes.append(epoch)
            event.cut |= len(event.samples) > _MOST_SAMPLES
            if not event.cut:
                event.samples += digests
                event.keys += keys
        self._waiting = []
        return len(self._passes) > known


def _note_rows(event: Evaluation, rows: list[int], width: int, output: Any) -> None:
    event.cut |= len(event.rows) > _MOST_SAMPLES
    if event.cut:
        return
    floats = [local(each) for each in tensors_in(output) if each.is_floating_point() and each.layout == torch.strided]
    by_row = next((each for each in floats if each.dim() and len(each) == len(rows)), torch.zeros(len(rows)))
    sizes = by_row.reshape(len(rows), -1).abs().sum(1, dtype=torch.float64)
    event.rows += rows
    event.outputs += sizes.nan_to_num(0.0, 0.0).tolist()
    event.batches.append(len(rows))
    event.widths = sorted({*event.widths, width})
    autocasts = torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")
    event.narrow |= autocasts or any(each.element_size() < 4 for each in floats)
