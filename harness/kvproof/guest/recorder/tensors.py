"""Small stand-ins for tensors and samples: sketches, digests and pickles."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import io
import math
import pickle
import random
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

STATE_WIDTH, GRADIENT_WIDTH = 8, 64
_CHUNK = 1 << 20
_SHIFT = 7919
_MOST_HASHED = 1 << 20


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Switch the recorder's modes off for its own arithmetic, which they would slow down several times."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def number(value: Any) -> float | None:
    """Return the value as a float, if it is a single finite number."""
    try:
        found = float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return found if math.isfinite(found) else None


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def address(tensor: Tensor) -> int:
    """Identify a tensor's memory, which its views share. It is 0 for one that has none of its own."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return 0
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # as under vmap
        return 0


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this process holds."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return a plain dense tensor. For a sharded one this is a collective, which every rank must call."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
        tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


@functools.lru_cache(maxsize=None)
def _signs() -> Tensor:
    return torch.randint(2, (2 * _CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu").double() * 2 - 1


def signs(count: int, *, shift: int = 0) -> Tensor:
    """Return fixed random signs, the same in every process."""
    start = shift * _SHIFT % _CHUNK
    return _signs()[start : start + count] if count <= _CHUNK else _signs().repeat(count // _CHUNK)[:count]


def raw(tensor: Tensor) -> bytes:
    if numpy is not None and type(tensor) is torch.Tensor:
        with contextlib.suppress(TypeError, RuntimeError):  # several times faster, where numpy can hold it
            return bytes(tensor.clone().numpy().tobytes())  # numpy() would forbid the script to resize its tensor
    flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    flat = (flat.clone() if flat.stride() == (1,) else torch.cat([flat, flat[:0]])).view(torch.uint8)
    return bytes(flat.tolist() if numpy is None else flat.numpy().tobytes())


def folded(tensor: Tensor, *, width: int = GRADIENT_WIDTH) -> Tensor:
    """Fold a tensor into at most `width` float64 sums with random signs.

    This is a count sketch (Charikar, Chen and Farach-Colton, 2002). It is linear, every element takes part, and it
    keeps norms and inner products in expectation, so sketches are compared as the tensors would be.
    """
    flat = whole(tensor)
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1)
    width = max(1, min(width, flat.numel()))
    sums = torch.zeros(width, dtype=torch.float64, device="cpu")
    for position, chunk in enumerate(flat.split(_CHUNK)):
        signed = chunk.cpu() * signs(chunk.numel(), shift=position)
        full = signed.numel() // width * width
        sums += signed[:full].view(-1, width).sum(0)
        sums[: signed.numel() - full] += signed[full:]
    return sums


def sums_and_signs(places: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the sum into which `folded` takes each of these flat indices, and with which sign."""
    within = places % _CHUNK
    return within % width, _signs()[places // _CHUNK * _SHIFT % _CHUNK + within]


def folded_at(values: Tensor, places: Tensor, width: int) -> Tensor:
    """Return what some elements add to the sums of a tensor in which they have these flat indices."""
    sums, sign = sums_and_signs(places, width)
    return torch.zeros(width, dtype=torch.float64, device="cpu").index_add_(0, sums, values * sign)


def finite(tensor: Tensor) -> Tensor:
    """An infinite element, as in a mask, must not hide the rest."""
    if tensor.is_floating_point() and tensor.element_size() > 1 and not math.isfinite(tensor.sum()):
        return tensor.nan_to_num(math.nan, math.pi, -math.pi)
    return tensor


def state_sketch(tensor: Tensor) -> bytes:
    """Sketch a tensor that only has to equal another. A sharded one is gathered."""
    return raw(folded(finite(whole(tensor)), width=STATE_WIDTH))


def hashes(tensor: Tensor) -> Tensor:
    """Hash each element by its value. The sums of these are the same however a tensor is cut up or put in order."""
    tensor = tensor.detach().cpu()
    bits = (tensor.abs() if tensor.is_complex() else tensor).double().view(torch.int64)
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        bits = (bits ^ (bits >> 32)) * factor
    return bits ^ (bits >> 29)


def total_of(hashed: Tensor) -> int:
    return int(hashed.sum()) % 2**62


def content_of(tensor: Tensor) -> int:
    """Return the sum of the hashes of what this process holds of a tensor, or 0 if that is large or unusual."""
    tensor = local(tensor)
    plain = type(tensor) is Tensor and address(tensor) and not (tensor.is_quantized or tensor.is_nested)
    return total_of(hashes(tensor)) if plain and tensor.numel() <= _MOST_HASHED else 0


def leaves(value: Any, *, depth: int = 6) -> Iterator[Any]:
    """Yield what is not a container, in a fixed order."""
    if depth and isinstance(value, Mapping):
        value = list(value.values())
    elif depth and dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        value = list(vars(value).values())
    if depth and isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item, depth=depth - 1)
    else:
        yield value


def tensors_in(value: object, *, depth: int = 6) -> list[Tensor]:
    return [leaf for leaf in leaves(value, depth=depth) if isinstance(leaf, torch.Tensor)]


def replaced(value: Any, stand_ins: dict[int, Tensor]) -> Any:
    """Return a copy of the containers that `leaves` looks into, with stand-ins for tensors, by their ids."""
    if not any(id(tensor) in stand_ins for tensor in tensors_in(value)):
        return value
    if isinstance(value, (list, tuple)):
        items = [replaced(item, stand_ins) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Tensor):
        return stand_ins[id(value)]
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        value = dict(value)
    own = copy.copy(value)
    fields = own if isinstance(own, MutableMapping) else vars(own)
    for name in list(fields):
        fields[name] = replaced(fields[name], stand_ins)
    return own


class _Pickler(pickle.Pickler):
    """Pickles a tensor's own elements. A row of a large tensor would otherwise take the whole storage along."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and value.numel():
            return _rebuild, (raw(value), value.dtype, tuple(value.shape), str(value.device))
        return NotImplemented


def _rebuild(content: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape).to(device, copy=True)


def pickled(value: object) -> bytes | None:
    """Return the value's pickle, or None if it has none. Only processes of this same run ever load it."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        return None
    return buffer.getvalue()


def digest(value: object) -> int:
    """Identify a sample by its content."""
    state = hashlib.blake2b(digest_size=7)
    for leaf in leaves(value):
        plain = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        state.update(raw(leaf) if plain else pickled(leaf) or b"")
    return int.from_bytes(state.digest(), "big")


def row_digests(tensor: Tensor) -> list[int]:
    content = memoryview(raw(tensor))
    width = len(content) // max(1, len(tensor))
    rows = (content[row * width : (row + 1) * width] for row in range(len(tensor)))
    return [int.from_bytes(hashlib.blake2b(row, digest_size=7).digest(), "big") for row in rows]


def random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), on_gpu, random.getstate(), numpy and numpy.random.get_state()


def foreign_random_state() -> object:
    """Return what changes whenever Python's or numpy's global generator draws. kvproof cannot join such draws."""
    return random.getstate(), numpy and pickle.dumps(numpy.random.get_state())


def set_random_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    if state[1] is not None:
        torch.cuda.set_rng_state(state[1])
    random.setstate(state[2])
    if numpy:
        numpy.random.set_state(state[3])


def seed(value: int) -> None:
    torch.default_generator.manual_seed(value)
    torch.cuda.manual_seed_all(value)  # put off until CUDA starts
    random.seed(value)
    if numpy:
        numpy.random.seed(value % 2**32)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
