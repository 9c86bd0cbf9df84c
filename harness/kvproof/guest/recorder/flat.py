"""Shows the recorder a model's own weights, where a library has flattened them and given each rank a range.

Each weight gets a stand-in: a parameter that shares its memory, and its gradient's, with this rank's part of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from kvproof.guest.protocol.shards import Shard

from . import shards
from .tensors import unwatched


@dataclass(eq=False)
class Piece:
    """This rank's range of one weight."""

    shape: Sequence[int]  # of the whole
    span: range  # in the flattened whole
    group: list[int]  # the ranks that hold the other ranges
    weight: Tensor  # the parameter that the script sees, which says whether it is trained
    holder: Tensor  # the tensor that an optimizer steps
    offset: int  # of the range in that, in its gradient and in its optimizer state
    size: int  # of the holder, while it is a shard
    values: Callable[[], Tensor] | None = None  # the range, if the holder does not always have it
    publish: Callable[[], None] | None = None  # makes the model compute with what was written to the range
    working: Callable[[], Tensor] | None = None  # the range that the model computes with, if the holder is a copy
    leaf: tuple[Tensor, int] | None = None  # the tensor to which autograd adds, and the offset there, if not `weight`
    is_replicated: bool = False  # `weight` is whole on each rank, and only the optimizer's copy is sharded
    is_hollow: bool = False  # `weight` has no elements, but while it is gathered

    def __post_init__(self) -> None:
        runs = [self.span.start, self.span.stop] if self.span else []
        self.shard = Shard([torch.Size(self.shape).numel()], [runs]) if len(self.group) > 1 else None
        self._stand_in = Parameter(torch.empty(0, device="cpu"))

    def cut(self, tensor: Tensor) -> Tensor:
        """Return the range, of a tensor that is laid out as the holder."""
        return self._shaped(tensor.detach().view(-1)[self.offset : self.offset + len(self.span)])

    def _shaped(self, part: Tensor) -> Tensor:
        return part if self.shard else part.view(tuple(self.shape))

    def stand_in(self) -> Parameter:
        own = self._stand_in
        with unwatched(), torch.inference_mode(False):
            own.grad = None
            own.data = self._shaped(self.values()) if self.values else self.cut(self.holder)
            own.requires_grad = self.weight.requires_grad
            gradient = self.holder.grad
            if gradient is not None and gradient.numel() == self.size and self.span:  # else it is not reduced yet
                own.grad = own.detach()
                own.grad.data = self.cut(gradient)  # which may be of another type
        return own


_pieces: dict[int, Piece] = {}  # by the id of a stand-in
_slots: dict[int, tuple[Module, dict[str, Piece]]] = {}  # by a module's id
_held: dict[int, list[Piece]] = {}  # by the id of a holder
_weights: set[int] = set()  # the ids of the parameters that pieces replace
_groups: dict[int, list[list[Piece]]] = {}  # by the id of an optimizer whose groups do not show what it trains

shards.finders.append(lambda weight: _pieces[id(weight)].shard if id(weight) in _pieces else None)


def add(piece: Piece, places: Iterable[tuple[Module, str]]) -> None:
    """`places` are the modules that have the weight, each with its name there."""
    _pieces[id(piece.stand_in())] = piece
    _held.setdefault(id(piece.holder), []).append(piece)
    _weights.add(id(piece.weight))
    for module, name in places:
        _slots.setdefault(id(module), (module, {}))[1][name] = piece


def set_groups(optimizer: Optimizer, groups: list[list[Piece]]) -> None:
    _groups[id(optimizer)] = groups


def piece_of(stand_in: Tensor) -> Piece | None:
    return _pieces.get(id(stand_in))


def elements(tensor: Tensor) -> int:
    """Count a stand-in as its whole weight."""
    return shards.elements(tensor) if id(tensor) in _pieces else tensor.numel()


def is_replaced(tensor: object) -> bool:
    return id(tensor) in _weights or id(tensor) in _held


def names_in(module: object) -> Iterable[str]:
    """Name the attributes of a module that have stand-ins. Their own memory may have been freed."""
    return _slots[id(module)][1] if id(module) in _slots else ()


def own_parameters(module: Module) -> dict[str, Tensor]:
    found: dict[str, Any] = {
        name: each for name, each in module._parameters.items() if each is not None and not is_replaced(each)
    }
    if id(module) not in _slots:
        return found
    stand_ins = {name: piece.stand_in() for name, piece in _slots[id(module)][1].items()}
    return {**stand_ins, **{name: each for name, each in found.items() if name not in stand_ins}}


def parameters(top: Module) -> Iterator[Tensor]:
    """As `top.parameters()`, but a tied weight may be yielded twice."""
    if not _pieces:
        return top.parameters()
    return (each for module in top.modules() for each in own_parameters(module).values())


def in_place_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Put the stand-ins of its weights in the place of each holder."""
    return [
        each
        for tensor in tensors
        for each in ([piece.stand_in() for piece in _held[id(tensor)]] if id(tensor) in _held else [tensor])
    ]


def groups_of(optimizer: Optimizer) -> list[list[Tensor]]:
    """Return the weights of each of an optimizer's groups."""
    if id(optimizer) in _groups:
        return [[piece.stand_in() for piece in group] for group in _groups[id(optimizer)]]
    return [in_place_of(group["params"]) for group in optimizer.param_groups]


def state_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    piece = piece_of(weight)
    state = optimizer.state.get(piece.holder if piece else weight, {})
    if not isinstance(state, dict) or (piece and not piece.span):
        return {}
    if piece is None:
        return state
    return {
        key: piece.cut(each.contiguous())
        if isinstance(each, Tensor) and each.dim() and each.numel() == piece.size
        else each
        for key, each in state.items()
    }


def publish(written: Iterable[Tensor]) -> None:
    """Call this on every rank, after writing to stand-ins."""
    with unwatched(), torch.no_grad():
        for piece in filter(None, map(piece_of, written)):
            if piece.publish:
                piece.publish()


def on_gradient(weight: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """As `register_hook`, for a weight that is not sharded."""
    piece = piece_of(weight)
    if piece is None:
        return weight.register_hook(hook)
    leaf, start = piece.leaf or (piece.weight, 0)
    stop = start + weight.numel()
    return leaf.register_hook(lambda gradient: None if gradient is None else hook(gradient.reshape(-1)[start:stop]))


def changed_beside(tensor: Tensor) -> Tensor | None:
    """Return the model's own range, if the script has changed that and not the optimizer's copy."""
    piece = piece_of(tensor)
    if piece is None or piece.working is None:
        return None
    own = piece.working().view(tensor.shape).to(tensor.device)
    return None if torch.allclose(own, tensor.to(own.dtype), 0, 0, equal_nan=True) else own.to(tensor.dtype)


def computed_with(tensor: Tensor) -> Tensor:
    """Return the whole weight, where a rank computes with one and needs no other rank for that."""
    piece = piece_of(tensor)
    return piece.weight if piece and piece.is_replicated else tensor
