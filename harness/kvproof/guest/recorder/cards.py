"""Runs a process on one card, while the script and its libraries see a card for each rank.

The driver shows the process that card alone, as `cuda:0`, and every other index is turned into 0.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch

from kvproof.guest.protocol.script import Plan

from . import kernels, source_lines
from .census import VISIBLE
from .changes import note_change
from .patching import replace_references, wrap
from .placement import Placement, replace_class, tell_current_device

_PACKAGES = ("torch.cuda", "torch.accelerator")
_DEVICE_PARAMETERS = ("device", "device_index", "peer_device")
_CHOSEN = "KVPROOF_CHOSEN_CARDS"  # what the script set, for the new interpreters below it
_GROUPING_BY_NODE = (
    "torch.distributed.run",
    "torch.distributed.distributed_c10d",
    "torch.distributed.fsdp._init_utils",
)
_COMPILED_CLASSES = ("Generator", "Stream", "Event")  # their first argument is a device


class _Visibility:
    """Keeps the driver's variable at one of the user's cards. `os.environ` still shows what was set."""

    def __init__(self, cards: Sequence[str], position: Callable[[], int]) -> None:
        self._cards, self._position, self._putenv = cards, position, os.putenv
        self.hidden = False  # by the script, which wants no card
        self.choose()
        wrap(os, "putenv", self._put)

    def choose(self) -> None:
        named = [card.strip() for card in os.environ.get(_CHOSEN, "all").split(",")]
        self.hidden = named[0] in ("", "-1")
        cards = [card for card in named if card in self._cards] or self._cards
        self._putenv(VISIBLE, "" if self.hidden else cards[self._position() % len(cards)])

    def _put(self, original: Callable[..., None], name: Any, value: Any) -> None:
        if os.fsdecode(name) == VISIBLE:
            os.environ[_CHOSEN] = os.fsdecode(value)
            self.choose()
        else:
            original(name, value)


_visibilities: list[_Visibility] = []


def choose_again() -> None:
    """Take the card of the rank that this process has become, unless it has started CUDA on another."""
    for visibility in _visibilities:
        visibility.choose()


def _first(place: Any) -> Any:
    """Return card 0 in place of any other, spelled alike. A negative index means no card."""
    if type(place) is int:
        return min(place, 0)
    if isinstance(place, (str, torch.device)) and str(place).startswith("cuda:"):
        return type(place)("cuda:0")
    return place


def _on_first(parameters: Sequence[str], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    moved = [_first(value) if name in _DEVICE_PARAMETERS else value for name, value in zip(parameters, args)]
    kwargs = {name: _first(value) if name in _DEVICE_PARAMETERS else value for name, value in kwargs.items()}
    return original(*moved, *args[len(moved) :], **kwargs)


def _public_functions() -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each function and constructor that torch's device packages define."""
    for name, module in list(sys.modules.items()):
        if ".".join(name.split(".")[:2]) in _PACKAGES:
            for key, value in list(vars(module).items()):
                if not key.startswith("_") and type(value) in (FunctionType, type) and value.__module__ == name:
                    owner, key = (value, "__init__") if isinstance(value, type) else (module, key)
                    if isinstance(vars(owner).get(key), FunctionType):
                        yield owner, key


def _redirect_calls() -> list[Any]:
    """Find the functions that take a device by their signatures, so that those of any release are covered."""
    wrappers = []
    for owner, name in _public_functions():
        parameters = list(inspect.signature(getattr(owner, name)).parameters)
        if set(parameters) & set(_DEVICE_PARAMETERS):
            wrap(owner, name, functools.partial(_on_first, parameters))
            wrappers.append(getattr(owner, name))
    return wrappers


def _count(visibility: _Visibility, world: int, _: Callable[[], int]) -> int:
    """torch itself visits the cards that it counts, so it gets the truth, but where it forms a group for each node."""
    module = next(source_lines.frames()).f_globals.get("__name__", "")
    visits = module.partition(".")[0] == "torch" and module not in _GROUPING_BY_NODE
    return 0 if visibility.hidden else 1 if visits else world


def _share_generator(world: int) -> None:
    torch.cuda.default_generators = torch.cuda.default_generators[:1] * world  # type: ignore[assignment]


@contextlib.contextmanager
def on_a_card(plan: Plan, rank: Callable[[], int], world: int) -> Iterator[None]:
    """Take the cards in turn, by the process's position in its run. CUDA starts only when the script uses it."""
    visibility = _Visibility(plan.cards, lambda: plan.position + rank())
    _visibilities.append(visibility)
    kernels.choose_repeatable()
    note_change("the cards used no TF32, no 16-bit partial sums, no autotuning and no kernel with dropout inside")
    wrappers = _redirect_calls()
    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        wrap(module, "device_count", functools.partial(_count, visibility, world), needed_by=())
    wrap(torch.cuda, "get_rng_state_all", lambda original: original() * world)
    replace_references([*wrappers, torch.cuda.device_count, torch.cuda.get_rng_state_all], in_classes_of=())
    tell_current_device(rank, world)
    for name in _COMPILED_CLASSES:
        if hasattr(torch, name):
            replace_class(
                torch, name, functools.partial(_on_first, ["device"], getattr(torch, name)), for_libraries=True
            )
    torch.cuda._lazy_call(functools.partial(_share_generator, world))
    # The recorder reads the script's lines from the stack, which the threads of a card's backward pass lack.
    with Placement("cuda:0"), torch.autograd.set_multithreading_enabled(False):
        yield


@functools.lru_cache(maxsize=None)
def identity(index: int) -> str:
    """Return what tells a card of this process from all others. Where torch does not say, all cards look alike."""
    return str(getattr(torch.cuda.get_device_properties(index), "uuid", "unknown"))
