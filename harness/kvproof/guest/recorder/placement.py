"""Sends the tensors that a script puts on any CUDA device to the one device that its process has."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import source_lines
from .changes import note_change
from .patching import wrap

ON_THE_CPU = "`cuda` was the CPU"


class Placement(TorchFunctionMode):
    """Sends whatever is bound for a CUDA device to `device`, in the thread that enters it and in all new ones."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = torch.device(device)
        self._change = ON_THE_CPU if device == "cpu" else "each process had one card, whichever the script named"
        wrap(torch, "set_default_device", lambda original, device: original(self.moved(device)))
        wrap(torch.serialization, "default_restore_location", self._restore)
        wrap(threading, "Thread._bootstrap_inner", self._run_thread)

    def moved(self, place: Any) -> Any:
        is_cuda = isinstance(place, (str, torch.device)) and str(place).startswith("cuda")
        return self._instead() if is_cuda or type(place) is int else place

    def _instead(self) -> Any:
        note_change(self._change)
        return self.device

    def _restore(self, original: Callable[..., Any], storage: Any, location: str) -> Any:
        return original(storage, str(self.moved(location)))

    def _run_thread(self, original: Callable[..., None], thread: threading.Thread) -> None:
        with self:
            original(thread)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "cuda":
            return args[0].to(self._instead())
        if name == "pin_memory" and self.device.type == "cpu":
            return args[0]
        if function is torch.device:
            if args and type(args[0]) is int:
                return self._instead()
            # Libraries keep a device, and use it where no mode is active. So on a card it must be the real one.
            named = function(*args, **kwargs)
            return self.moved(named) if self.device.type == "cuda" and named.index else named
        if name in ("to", "_parse_to"):
            position = int(name == "to")
            args = (*args[:position], *map(self.moved, args[position : position + 1]), *args[position + 1 :])
        if "device" in kwargs:
            kwargs["device"] = self.moved(kwargs["device"])
        if "pin_memory" in kwargs and self.device.type == "cpu":
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def tell_script(name: str, answer: Callable[..., Any], *, and_libraries: bool = False) -> None:
    """Answer the script's own calls of a CUDA function. torch always gets the truth."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_told = not source_lines.called_by_torch() if and_libraries else source_lines.called_by_user()
        return (answer if is_told else original)(*args, **kwargs)

    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        wrap(module, name, around, needed_by=())


def tell_current_device(rank: Callable[[], int], count: int, *, and_libraries: bool = False) -> None:
    for name in ("current_device", "current_device_index"):
        tell_script(name, lambda *_, **__: rank() % count, and_libraries=and_libraries)


def replace_class(owner: Any, name: str, make: Callable[..., Any], *, for_libraries: bool = False) -> None:
    """Give the script `make(...)` where it builds this class. For everything else the name still acts as the class."""
    original = getattr(owner, name)

    class Redirecting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (make if for_libraries or source_lines.called_by_user() else original)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is stand_in else bool(super().__instancecheck__(value))

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is stand_in else bool(super().__subclasscheck__(kind))

    stand_in = Redirecting(name, (original,), {})
    setattr(owner, name, stand_in)
