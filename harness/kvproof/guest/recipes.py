"""Turns recipes into arrays. The oracle uses the same functions, so both sides start from the same numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from kvproof.guest.protocol.training_scenario import IGNORED

if TYPE_CHECKING:
    from kvproof.guest.protocol.operations import ArraySpec
    from kvproof.guest.protocol.training_scenario import Parameter, TrainingScenario

    Array = np.ndarray[Any, Any]

_PERIOD = 16381  # a longer array repeats itself, which is quicker; no chunk, bucket or shard has this prime length
_MULTIPLIERS = (np.uint32(0x2C1B3C6D), np.uint32(0x297A2D39))
_HALF, _SPARE = np.uint32(15), np.uint32(6)
_POSITIONS = np.arange(_PERIOD, dtype=np.uint32) * np.uint32(0x9E3779B1)
_BLOCK = 64  # samples whose targets are made together
_SMALLEST, _SMALL = 3, 64  # elements; tiny parameters come by the hundred, with few samples each


def mix(*parts: object) -> int:
    """Return a seed that depends on every part, and is the same in any interpreter."""
    return crc32(" ".join(map(str, parts)).encode())


def _whole_numbers(seeds: Sequence[int], size: int, low: int, high: int) -> Array:
    """Return `size` numbers for each seed, by a multiply-and-shift hash of seed and position."""
    if low == high:
        return np.full((len(seeds), size), low, dtype=np.float32)
    bits = np.array([seed & 0xFFFFFFFF for seed in seeds], dtype=np.uint32).reshape(-1, 1) + _POSITIONS[:size]
    for multiplier in _MULTIPLIERS:
        bits ^= bits >> _HALF
        bits *= multiplier
    bits >>= _SPARE
    numbers: Array = ((bits % np.uint32(high - low + 1)).astype(np.int32) + low).astype(np.float32)
    return numbers if size <= _PERIOD else np.tile(numbers, -(-size // _PERIOD))[:, :size]


def _size(shape: Sequence[int]) -> int:
    size = 1
    for length in shape:
        size *= length
    return size


@lru_cache(maxsize=512)
def _block_of_targets(seed: int, name: str, block: int, size: int, low: int, high: int) -> Array:
    samples = range(block * _BLOCK, (block + 1) * _BLOCK)
    return _whole_numbers([mix(seed, name, sample) for sample in samples], size, low, high)


@lru_cache(maxsize=4096)
def _few_numbers(seed: int, size: int, low: int, high: int) -> Array:
    return _whole_numbers([seed], size, low, high)


def make(recipe: ArraySpec) -> Array:
    """Return a recipe's values as float32; for a row-sparse one, only its rows."""
    shape = tuple(recipe.shape) if recipe.rows is None else (len(recipe.rows), *recipe.shape[1:])
    size = _size(shape)
    if size <= _SMALL:
        values = _few_numbers(recipe.seed, size, recipe.low, recipe.high).reshape(shape).copy()
    else:
        values = _whole_numbers([recipe.seed], size, recipe.low, recipe.high).reshape(shape)
    return values if recipe.scale == 1 else values * np.float32(recipe.scale)


def targets(seed: int, parameter: Parameter, samples: Sequence[int]) -> Array:
    """Return each sample's target for a parameter, along a new first axis. For a sparse one it is one row."""
    shape = tuple(parameter.start.shape[1:] if parameter.role == "sparse" else parameter.start.shape)
    name, size, (low, high) = parameter.name, _size(shape), parameter.targets
    if _SMALLEST <= size <= _SMALL and len(samples):
        made = np.array([_block_of_targets(seed, name, n // _BLOCK, size, low, high)[n % _BLOCK] for n in samples])
    else:
        made = _whole_numbers([mix(seed, name, sample) for sample in samples], size, low, high)
    return made.reshape((len(samples), *shape))


def rows(seed: int, parameter: Parameter, samples: Sequence[int]) -> Array:
    """Return the row of a sparse parameter that each sample uses. No sample uses the last of several rows."""
    usable = max(1, parameter.start.shape[0] - 1)
    return np.array([mix("row", seed, parameter.name, sample) % usable for sample in samples], dtype=np.int64)


def texts(scenario: TrainingScenario, samples: Sequence[int]) -> dict[str, Array]:
    """Return a network's tokens, routes and labels [samples, length], and its targets [samples, length, vocabulary]."""
    network = scenario.network
    assert network is not None
    vocabulary = next(each for each in scenario.parameters if each.name == network.layers[0].weights[0]).start.shape[0]

    def drawn(name: str, low: int, high: int, *shape: int) -> Array:
        seeds = [mix(scenario.seed, name, sample) for sample in samples]
        return _whole_numbers(seeds, network.length * _size(shape), low, high).reshape(
            len(seeds), network.length, *shape
        )

    labels = drawn("labels", 0, vocabulary - 1)
    if network.ignores:  # a prompt, whose length differs from text to text
        labels[np.arange(network.length) < drawn("prompts", 0, network.length - 1)[:, :1]] = IGNORED
    return {
        "tokens": drawn("tokens", 0, vocabulary - 1).astype(np.int64),
        "routes": drawn("routes", 0, network.routes - 1).astype(np.int64),
        "labels": labels.astype(np.int64),
        "targets": drawn("targets", -1, 2, vocabulary),
    }


def terms(scenario: TrainingScenario, samples: Sequence[int]) -> int:
    """Return the number of terms that these samples add to the mean loss."""
    return len(samples) if scenario.network is None else int((texts(scenario, samples)["labels"] != IGNORED).sum())
