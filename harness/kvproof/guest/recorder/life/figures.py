"""Gathers the numbers that a script gives out after an evaluation. Which of them are metrics is for a judge to find."""

from __future__ import annotations

import collections
import contextlib
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kvproof.guest.protocol.life import Figure

from .. import source_lines
from ..observer import Observer
from ..patching import after_import, wrap
from .numerals import figures_in

_MOST_FIGURES = 2000
_MOST_FILES, _MOST_BYTES = 64, 1 << 16
_MOST_REPEATS = 4  # of one line: more are a dump of predictions, or a log of batches
Reader = Callable[..., Any]  # gets a call's arguments, and returns the values in it by their names


def _pair(_: object, tag: object = "", scalar_value: object = None, *__: object, **___: object) -> object:
    return {tag: scalar_value}


def _first(_: object, values: object = None, *__: object, **keywords: object) -> object:
    return keywords if values is None else values


# The module, its function, what a figure of it is called, and how it is read.
_SINKS: list[tuple[str, str, str, Reader]] = [
    ("torch.optim.lr_scheduler", "ReduceLROnPlateau.step", "the scheduler's metric", _first),
    ("torch.utils.tensorboard.writer", "SummaryWriter.add_scalar", "TensorBoard's", _pair),
    ("tensorboardX.writer", "SummaryWriter.add_scalar", "TensorBoard's", _pair),
    ("accelerate.accelerator", "Accelerator.log", "the logged", _first),
    ("transformers.trainer", "Trainer.log", "the logged", _first),
    ("mlflow", "log_metric", "MLflow's", partial(_pair, None)),
    ("mlflow", "log_metrics", "MLflow's", partial(_first, None)),
    *(
        (f"{package}.loops.evaluation_loop", "_EvaluationLoop._on_evaluation_end", "the logged", reader)
        for package in ("lightning.pytorch", "pytorch_lightning")
        for reader in [lambda loop, *_, **__: loop.trainer.callback_metrics]
    ),
]


class Figures:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._is_open = False
        self._kept: list[Figure] = []
        self._recent: list[Figure] = []  # since the last call of a model
        self._of_batches: set[str] = set()  # the names of those that report on an evaluation's progress
        self._files: dict[str, tuple[int, str]] = {}  # how far each has been read, and where it was opened
        self._unfinished = ""  # the start of a line
        for stream in (sys.stdout, sys.stderr):
            wrap(stream, "write", self._write, needed_by=())
        for module, path, label, reader in _SINKS:
            after_import(module, partial(wrap, path=path, around=partial(self._sink, label, reader), needed_by=()))
        after_import("wandb", partial(wrap, path="init", around=self._start_wandb, needed_by=()))

    def _start_wandb(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It puts a new `log` in place for each run."""
        run = original(*args, **kwargs)
        for owner in (run, sys.modules["wandb"]):
            wrap(owner, "log", partial(self._sink, "wandb's", partial(_first, None)), needed_by=())
        return run

    def _sink(self, label: str, reader: Reader, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_open:
            self.note(label, reader(*args, **kwargs))
        return original(*args, **kwargs)

    def note(self, name: str, value: Any, *, depth: int = 2) -> None:
        if not (self._is_open and self._observer.tape.listening):
            return
        if isinstance(value, Mapping):
            for key, each in list(value.items()) if depth else ():
                self.note(f"{name} {key}", each, depth=depth - 1)
        elif isinstance(value, numbers.Real) or (type(value) is torch.Tensor and value.dim() == 0):
            is_whole = isinstance(value, numbers.Integral) or (torch.is_tensor(value) and not value.is_floating_point())
            with contextlib.suppress(RuntimeError, OverflowError):
                self._add([Figure(source_lines.printable(name), float(value), source_lines.site(), is_whole=is_whole)])

    def _write(self, original: Callable[[str], int], text: str) -> int:
        if self._is_open and self._observer.tape.listening and isinstance(text, str):
            *lines, self._unfinished = (self._unfinished[-_MOST_BYTES:] + text).split("\n")
            if "\r" in self._unfinished:  # a progress bar
                self._unfinished = ""
            for line in lines:
                self._add(figures_in(source_lines.printable(line.rstrip().rpartition("\r")[2]), source_lines.site()))
        return original(text)

    def _add(self, figures: list[Figure]) -> None:
        if len(self._kept) + len(self._recent) < _MOST_FIGURES:
            self._recent += figures

    def follow_file(self, path: str, site: str, *, appends: bool) -> None:
        """Call this before the file is opened."""
        self._read_files([path] if path in self._files else [])
        self._files.pop(path, None)
        self._files[path] = _size(path) if appends else 0, site
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]

    def _read_files(self, paths: list[str]) -> None:
        for path in paths:
            (start, site), end = self._files[path], _size(path)
            self._files[path] = end, site
            if self._is_open and 0 < end - start <= _MOST_BYTES:
                with contextlib.suppress(OSError, UnicodeError), self._observer.tape.paused(), open(path, "rb") as file:
                    for line in os.pread(file.fileno(), end - start, start).decode().splitlines():
                        self._recent += figures_in(line, site)[: max(0, _MOST_FIGURES - len(self._recent))]

    def begin(self) -> None:
        self._read_files(list(self._files))
        self._is_open, self._kept, self._recent, self._of_batches, self._unfinished = True, [], [], set(), ""

    def before_call(self, *, continues: bool) -> None:
        """`continues` says that the script is still in its loop over the same data."""
        self._read_files(list(self._files))
        if continues:
            self._of_batches.update(figure.name for figure in self._recent)
        self._kept, self._recent = self._kept + self._recent, []

    def end(self) -> list[Figure]:
        self.before_call(continues=False)
        self._is_open = False
        times = collections.Counter(figure.name for figure in self._kept if not figure.position)
        return [each for each in self._kept if each.name not in self._of_batches and times[each.name] <= _MOST_REPEATS]


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
