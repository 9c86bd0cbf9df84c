"""Names all the tensors that the script keeps as training state. Nothing here calls a collective."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from . import flat, reachable
from .reachable import Found
from .tensors import local
from .weights import Models, is_ready, labelled_by_class, unwrapped


def memory_of(tensor: Tensor) -> int:
    """Identify where a tensor starts, which its aliases share."""
    part = local(tensor)
    return (part.data_ptr() if type(part) is Tensor and part.layout == torch.strided else 0) or id(tensor)


def registered(module: Module) -> dict[str, Tensor]:
    """Return a module's own parameters and buffers."""
    named = {**flat.own_parameters(module), **module._buffers}.items()
    return {name: tensor for name, tensor in named if tensor is not None and is_ready(tensor)}


def below(module: Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of a module and of all that it holds."""
    return {path + name: tensor for path, part in unwrapped(module) for name, tensor in registered(part).items()}


def _modules(models: Models) -> list[tuple[str, Module]]:
    """The trained models are labelled first, so that a copy that is made earlier or later takes no label of theirs."""
    trained = set(map(id, models.trained().values()))
    tops = [top for top in models.outermost() if any(map(registered, top.modules()))]
    tops.sort(key=lambda top: trained.isdisjoint(map(id, flat.parameters(top))))
    return [below for label, top in labelled_by_class(tops) for below in unwrapped(top, label)]


def shadows(values: Iterable[Found], models: Models) -> Iterator[Found]:
    """Yield the tensors of each container that has one of the right shape for every trained weight of some model."""
    trained = {id(tensor): tensor for tensor in models.trained().values()}
    groups = [list(trained.values())]
    groups += [[each for each in flat.parameters(top) if id(each) in trained] for top in models.outermost()]
    wanted = [collections.Counter(tuple(each.shape) for each in group) for group in groups if group]
    containers: dict[int, list[Found]] = collections.defaultdict(list)
    for found in values:
        in_container = found.path.endswith("]")
        if in_container and issubclass(type(found.value), Tensor) and is_ready(found.value):
            containers[id(found.holder)].append(found)
    for members in containers.values():
        shapes = collections.Counter(tuple(found.value.shape) for found in members if not found.value.is_nested)
        if any(not each - shapes for each in wanted):
            yield from members


def held(models: Models) -> dict[str, Tensor]:
    """Return the parameters and buffers of all live models, and the copies of the weights that are kept outside them.

    Names are as "Net:fc.weight", "Net#2:fc.weight" and "ema.shadow['fc.weight']", whatever wraps the models. A tensor
    is listed once, and a sharded one as it is. Call this from the script's thread, with the recorder's modes off.
    """
    modules = _modules(models)
    named = [(path + name, tensor) for path, module in modules for name, tensor in registered(module).items()]
    named += models.trained().items()  # some may be in no module
    values = reachable.walk((path.rstrip(".:"), module) for path, module in modules)
    named += [(found.path, found.value) for found in shadows(values, models)]
    taken = {memory_of(each.grad) for each in models.trained().values() if each.grad is not None}
    tensors = {}
    for name, tensor in named:
        if memory_of(tensor) not in taken:
            taken.add(memory_of(tensor))
            tensors[name] = tensor
    return tensors
