"""Reads the state of random generators, and watches those of Python and numpy, which torch's operators do not show."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import random
import threading
from collections.abc import Callable
from typing import Any

import torch

from .tensors import leaves, raw

_PYTHONS = (
    "random uniform triangular randint randrange choice choices sample shuffle gauss normalvariate lognormvariate "
    "expovariate vonmisesvariate gammavariate betavariate paretovariate weibullvariate binomialvariate"
)
_SEEDING = ("seed", "setstate", "set_state")
_NO_DRAWS = ("get_state", "spawn", "bit_generator")
_SEED = "_kvproof_seed"  # on a generator: its state at the first draw after it was seeded

Identity = Callable[[], "tuple[int, int]"]  # gives a generator's state and seed
# Makes a draw, given its name, its generator's identity, and the call that makes it.
Listener = Callable[[str, Identity, Callable[[], Any]], Any]


def _hashed(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "big")


def of_operator(args: Any, kwargs: dict[str, Any]) -> tuple[int, int]:
    """Return the state and the seed of the generator from which a torch operator is about to draw."""
    given = [*args, *kwargs.values()]
    generator = next((each for each in given if isinstance(each, torch.Generator)), None)
    if generator is None:
        device = kwargs.get("device") or next((each.device for each in given if isinstance(each, torch.Tensor)), None)
        generator = torch.default_generator
        if device is not None and device.type == "cuda" and torch.cuda.is_available():
            torch.cuda.init()
            generator = torch.cuda.default_generators[torch._C._cuda_getDevice()]
    return _hashed(raw(generator.get_state())), generator.initial_seed()


def _state(generator: Any) -> int:
    if isinstance(generator, random.Random):
        return hash(random.Random.getstate(generator)[1])
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    parts = (each.tobytes() if hasattr(each, "tobytes") else repr(each).encode() for each in leaves(state))
    return _hashed(b"".join(parts))


class _Watch(threading.local):
    listener: Listener
    inside = False  # one draw may be made of others

    def draw(self, name: str, generator: Any, notes: dict[str, Any], call: Callable[[], Any]) -> Any:
        if name in _SEEDING:
            notes.pop(_SEED, None)
        if self.inside or name in _SEEDING or isinstance(generator, random.SystemRandom):
            return call()
        self.inside = True
        try:
            if _SEED not in notes:
                notes[_SEED] = _state(generator)
            return _Watch.listener(name, lambda: (_state(generator), notes[_SEED]), call)
        finally:
            self.inside = False


_watch = _Watch()


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _watch.draw(name, self, vars(self), lambda: original(self, *args, **kwargs))

    return method


def _function(name: str, original: Any, generator: Any, notes: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return _watch.draw(name, generator, notes, lambda: original(*args, **kwargs))

    function.__module__, function.__qualname__ = "numpy.random", name  # by which it is pickled
    return function


def _methods(kind: type) -> list[str]:
    return [name for name in dir(kind) if not name.startswith("_") and name not in _NO_DRAWS]


def _watched(kind: type) -> type:
    """numpy's classes cannot be patched. This subclass draws the same numbers, and is pickled as the original."""

    class StandsIn(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind) if cls is watched else super().__instancecheck__(instance)

    methods = {name: _method(name, getattr(kind, name)) for name in _methods(kind)}
    watched: type = StandsIn(kind.__name__, (kind,), {**methods, "__module__": "numpy.random"})
    return watched


def _watch_numpy(module: Any) -> None:
    notes: dict[str, Any] = {}
    for name in _methods(module.RandomState):
        if hasattr(module, name):
            setattr(module, name, _function(name, getattr(module, name), module.mtrand._rand, notes))
    module.RandomState, module.Generator = _watched(module.RandomState), _watched(module.Generator)
    original = module.default_rng

    @functools.wraps(original)
    def default_rng(seed: Any = None) -> Any:
        made = original(seed)
        return made if made is seed else module.Generator(made.bit_generator)

    default_rng.__module__ = "numpy.random"
    module.default_rng = default_rng


def watch(listener: Listener) -> None:
    """Have `listener` make every draw of Python's and numpy's generators."""
    _Watch.listener = staticmethod(listener)
    shared = vars(random)["_inst"]
    for name in (*_PYTHONS.split(), *_SEEDING):
        if hasattr(random.Random, name):
            setattr(random.Random, name, _method(name, getattr(random.Random, name)))
            setattr(random, name, getattr(shared, name))
    with contextlib.suppress(ImportError):
        _watch_numpy(importlib.import_module("numpy.random"))
