"""Hands a replay's optimizer the ranks' gradient and settings, so that nothing but its step can differ from theirs.

A replay's own gradient differs by rounding, which Adam turns into a whole step wherever the gradient is near zero.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvproof.guest.protocol.events import Sketches
from kvproof.guest.protocol.shards import Shard

from . import flat, shards
from .observer import Observer
from .tensors import local, number, pickled, random_state, set_random_state, signs, whole

# The keys that torch's optimizers define and recipes rescale with the batch. Others may hold the world size itself.
RECIPE = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "alpha", "rho")
_KEY = ("handover",)


@dataclass
class _Offer:
    """One rank's part. Ranks with equal gradients name one file."""

    file: str
    shards: dict[str, Shard | None]  # of the gradients in it
    scale: float  # by which a fused optimizer will divide them
    skips: bool  # a loss scaler has told it to
    random_state: tuple[Any, ...]  # for noise that the step draws
    settings: dict[str, list[dict[str, Any]]]  # by a group's weights: an optimizer may wrap another that has them too


def _scale(optimizer: Optimizer) -> float:
    return number(getattr(optimizer, "grad_scale", None)) or 1.0


def settings_of(optimizers: list[Optimizer]) -> dict[str, list[float]]:
    """Return the real numbers in the parameter groups, by key."""
    found: dict[str, list[float]] = {}
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        for key, value in group.items():
            for each in () if key == "params" else value if isinstance(value, (list, tuple)) else [value]:
                if (isinstance(each, float) or key in RECIPE) and number(each) is not None:
                    found.setdefault(str(key), []).append(float(each))
    return found


def _is_numeric(value: Any) -> bool:
    return all(number(each) is not None for each in (value if isinstance(value, (list, tuple)) else [value]))


class Handover:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._folder = Path(observer.plan.folder) / "tape"
        self._lent: list[tuple[dict[str, Any], str, Any, Any]] = []  # a group, a key, its own value and the ranks'

    def _groups(self) -> Iterator[tuple[dict[str, Any], list[str]]]:
        models = self._observer.models
        names = {id(weight): name for name, weight in models.trained().items()}
        for optimizer in models.optimizers:
            for group, weights in zip(optimizer.param_groups, flat.groups_of(optimizer)):
                yield group, [names[id(weight)] for weight in weights if id(weight) in names]

    def offer(self, optimizer: Optimizer, weights: dict[str, Tensor], sketches: Sketches) -> None:
        gradients = {name: shards.part_of(each.grad, each) for name, each in weights.items() if each.grad is not None}
        content = repr([(name, sketches.get(name), shard) for name, (_, shard) in gradients.items()]).encode()
        name = f"{self._tape.window}.gradient.{hashlib.blake2b(content, digest_size=12).hexdigest()}"
        with contextlib.ExitStack() as stack:
            file = None
            with contextlib.suppress(FileExistsError):
                file = stack.enter_context((self._folder / name).open("xb")) if self._tape.recording else None
            for weight, (gradient, shard) in gradients.items():
                if file:
                    file.write(pickled((weight, whole(gradient).cpu(), shard)) or b"")
        settings: dict[str, list[dict[str, Any]]] = {}
        for group, names in self._groups():
            own = {key: group[key] for key in RECIPE if key in group and _is_numeric(group[key])}
            for weight in names:
                settings.setdefault(weight, []).append(own)
        places = {weight: shard for weight, (_, shard) in gradients.items()}
        skips = bool(number(getattr(optimizer, "found_inf", None)))
        self._tape.put_for_step(_KEY, _Offer(name, places, _scale(optimizer), skips, random_state(), settings))

    def take(self, optimizer: Optimizer, weights: dict[str, Tensor]) -> None:
        offers: list[_Offer] = self._tape.get_for_step(_KEY)
        if offers:
            self._take_gradients(offers, weights, _scale(optimizer))
            self._take_settings(offers)
            set_random_state(offers[0].random_state)
            found = getattr(optimizer, "found_inf", None)
            if isinstance(found, Tensor):
                found.fill_(offers[0].skips)

    def _take_gradients(self, offers: list[_Offer], weights: dict[str, Tensor], scale: float) -> None:
        """Each weight gets the mean over the ranks that have a gradient for it. One tensor is in memory at a time."""
        holders = collections.Counter(held for offer in offers for held in offer.shards.items())
        begun: set[str] = set()
        for position, (file, ranks) in enumerate(collections.Counter(offer.file for offer in offers).items()):
            factor = ranks * scale / next(offer.scale for offer in offers if offer.file == file)
            with contextlib.suppress(FileNotFoundError), (self._folder / file).open("rb") as stream:
                while stream.peek(1):
                    name, given, shard = pickle.load(stream)
                    if name in weights and shards.fits(given, shard, weights[name]):
                        given *= factor / holders[name, shard]
                        if self._observer.plan.perturb and given.dtype in (torch.float32, torch.float64):
                            moves = signs(given.numel(), shift=1 + position + self._tape.window)
                            given += given * moves.to(given.dtype).view(given.shape) * torch.finfo(given.dtype).eps
                        _set_gradient(weights[name], given, shard, add=name in begun)
                        begun.add(name)

    def _take_settings(self, offers: list[_Offer]) -> None:
        turns: collections.Counter[str] = collections.Counter()
        for group, names in self._groups():
            offered = (own for name in names for offer in offers for own in offer.settings.get(name, [])[turns[name] :])
            for key, value in next(offered, {}).items():
                if key in group and _differ(group[key], value):
                    self._lent.append((group, key, group[key], value))
                    group[key] = value
            turns.update(names)

    def give_back(self) -> None:
        """A scheduler computes the next rate from the last, which has to be the replay's own."""
        for group, key, own, lent in self._lent:
            if group[key] is lent:
                group[key] = own
        self._lent = []


def _differ(own: Any, other: Any) -> bool:
    if isinstance(own, (list, tuple)) and isinstance(other, (list, tuple)):
        return list(map(number, own)) != list(map(number, other))
    return number(own) != number(other)


def _set_gradient(weight: Tensor, given: Tensor, shard: Shard | None, *, add: bool) -> None:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    if shard and weight.grad.layout != torch.strided:
        return
    if weight.grad.layout != torch.strided:
        own = weight.grad.coalesce()
        sparse = given.to(own.device, own.dtype).sparse_mask(own)
        weight.grad = own + sparse if add else sparse
        return
    if shard and not add:
        local(weight.grad).data.zero_()
    shards.write(weight.grad, given, shard, weight, add=add or shard is not None)
