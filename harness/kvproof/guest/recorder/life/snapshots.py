"""Logs what a checkpoint has to bring back: all the state at chosen steps, and digests at each."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvproof.guest.protocol.life import Chance, Held, Trained

from .. import flat, holdings, shards
from ..observer import Observer
from ..patching import wrap
from ..tensors import local, number, random_state, raw, state_sketch, unwatched
from .calls import Calls

_SCALER_KEYS = {"scale": "scale", "_growth_tracker": "count of steps towards a larger scale"}
_SCHEDULER_KEYS = {"last_epoch": "count of steps", "best": "best metric", "num_bad_epochs": "count of bad epochs"}


def generator_states() -> list[int]:
    of_torch, of_card, of_python, of_numpy = random_state()
    on_card = b"" if of_card is None else raw(of_card)
    return [zlib.crc32(each) for each in (raw(of_torch), on_card, pickle.dumps(of_python), pickle.dumps(of_numpy))]


def _numbers(states: list[tuple[str, dict[str, Any]]], keys: dict[str, str]) -> dict[str, float]:
    labels = [label for label, _ in states]
    return {
        f"{label}{f' #{labels[:at].count(label) + 1}' * (label in labels[:at])}'s {meaning}": number(state[key]) or 0.0
        for at, (label, state) in enumerate(states)
        for key, meaning in keys.items()
        if key in state
    }


class Snapshots:
    def __init__(self, observer: Observer, calls: Calls) -> None:
        self._observer, self._calls = observer, calls
        self._due = set(observer.plan.life.snapshots)
        self._scalers: list[Any] = []
        self._schedulers: list[Any] = []
        wrap(torch.amp, "GradScaler.__init__", partial(self._note, self._scalers), needed_by=())
        for name in ("LRScheduler", "ReduceLROnPlateau"):
            wrap(torch.optim.lr_scheduler, f"{name}.__init__", partial(self._note, self._schedulers), needed_by=())
        calls.before_training.append(self._log_state)
        observer.before_update.append(self._before_update)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._observer.channel.send(Chance(generator_states()))
        trained = map(flat.computed_with, self._observer.models.trained(optimizer).values())
        weights = [each.detach() for each in trained if each.requires_grad and not shards.found_for(each)]
        whole = [each for each in weights if type(each) is Tensor and each.is_floating_point() and each.numel()]
        size = number(sum(torch.linalg.vector_norm(each, dtype=torch.float64).cpu() for each in whole))
        if size:
            self._observer.channel.send(Trained(size))

    def _note(self, known: list[Any], original: Callable[..., None], made: Any, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        known.append(made)

    def _log_state(self) -> None:
        observer = self._observer
        if observer.tape.window not in self._due:
            return
        self._due.remove(observer.tape.window)
        with observer.tape.paused(), unwatched():
            weights = observer.models.trained()
            names = {id(weight): name for name, weight in weights.items()}
            state = {
                f"{key} of {name}": shards.sketch(torch.as_tensor(value), weight, of_state=True)
                for optimizer in observer.models.optimizers
                for name, weight in weights.items()
                for key, value in flat.state_of(optimizer, weight).items()
                if isinstance(value, (Tensor, int, float))
            }
            called = (holdings.below(module).values() for module in self._calls.in_training.values())
            used = {id(tensor) for tensors in called for tensor in tensors}
            others = {name: each for name, each in holdings.held(observer.models).items() if id(each) not in names}
            held = Held(
                weights={name: shards.sketch(each, of_state=True) for name, each in weights.items()},
                optimizer=state,
                used=_sketches({name: local(each) for name, each in others.items() if id(each) in used}),
                copies=_sketches({name: local(each) for name, each in others.items() if id(each) not in used}),
                scalers=_numbers([("the loss scaler", each.state_dict()) for each in self._scalers], _SCALER_KEYS),
                schedulers=_numbers([(type(each).__name__, vars(each)) for each in self._schedulers], _SCHEDULER_KEYS),
            )
        observer.channel.send(held)


def _sketches(tensors: dict[str, Tensor]) -> dict[str, bytes]:
    return {name: state_sketch(tensor) for name, tensor in tensors.items()}
