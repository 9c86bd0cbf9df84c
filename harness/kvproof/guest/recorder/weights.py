"""Finds the script's models, and names their tensors alike in every process, however they are wrapped."""

from __future__ import annotations

import collections
import gc
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from kvproof.guest.protocol.shards import Place, Shard

from . import flat, shards, source_lines
from .patching import wrap
from .tensors import signs, whole

_WRAPPERS = {
    "DistributedDataParallel",
    "DataParallel",
    "OptimizedModule",
    "FullyShardedDataParallel",
    "_FabricModule",
    "DeepSpeedEngine",
}


def is_a(value: object, names: set[str]) -> bool:
    """Test by class name, for libraries that may not be installed."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_wrapper(module: Module) -> bool:
    return is_a(module, _WRAPPERS)


def wrapped_by(module: Module) -> Module:
    """Return the script's own module, which a wrapper may hold."""
    return next((each for each in module.modules() if not is_wrapper(each)), module)


def is_ready(tensor: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def unwrapped(module: Module, prefix: str = "") -> list[tuple[str, Module]]:
    """List a module and those below it, by paths from which the wrappers are left out."""
    found = [(prefix, module)]
    for name, child in module._modules.items():
        if child is not None:
            found += unwrapped(child, prefix if is_wrapper(module) else f"{prefix}{name}.")
    return found


class Models:
    def __init__(self, places: Callable[[], dict[str, Place] | None] = lambda: None) -> None:
        """`places` says what this rank's tensors are on one device, if the script splits its model by hand."""
        self._places = places
        self._shards: dict[int, tuple[Tensor, Shard]] = {}  # by a tensor's id, which holding it keeps its own
        self._copies: set[str] = set()  # the names of those that a lower rank holds too
        self.layers: dict[int, str] = {}  # by a module's id: the name of its first trained weight
        shards.finders.append(lambda weight: self._shards.get(id(weight), (None, None))[1])
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self.made_at: dict[int, str] = {}  # by a module's id: the script's line, outside any constructor
        self.learning: set[int] = set()  # the ids of the optimizers' weights that have been seen unfrozen
        self.optimizers: list[Optimizer] = []
        self._known: tuple[int, ...] = ()
        self._names: dict[int, str] = {}
        self._tops: list[tuple[str, Module]] = []
        self.used: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()  # modules that were called
        self._computed_with: dict[int, bool] = {}  # in the first step, by id: whether that came after a sum
        self.has_summed = False  # activations over the ranks, since a matrix was last used
        wrap(torch.nn.Module, "__init__", self._note_module)
        wrap(torch.nn.Module, "__setstate__", self._note_module)
        wrap(torch.optim.Optimizer, "__init__", self._note_optimizer)

    def _note_module(self, original: Callable[..., None], module: Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._modules[next(self._serials)] = module
        makers = (frame for frame in source_lines.users_frames() if frame.f_code.co_name != "__init__")
        self.made_at[id(module)] = source_lines.place(next(makers, None))

    def _note_optimizer(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.optimizers.append(optimizer)

    def note_use(self, tensors: list[Tensor]) -> None:
        weights = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
        self.has_summed &= all(weight.dim() < 2 for weight in weights)
        for weight in weights:
            self._computed_with.setdefault(id(weight), self.has_summed)

    def comes_after_a_sum(self, weight: Tensor) -> bool:
        return self._computed_with.get(id(weight), False)

    def is_used(self, weight: Tensor) -> bool:
        """FSDP computes with a gathered copy of a sharded weight, so those are all taken to be used."""
        return id(weight) in self._computed_with or hasattr(weight, "full_tensor") or bool(flat.piece_of(weight))

    def outermost(self) -> list[Module]:
        modules = [module for module in self._modules.values() if not is_wrapper(module)]
        inner = {id(below) for module in modules for _, below in unwrapped(module)[1:]}
        return [module for module in modules if id(module) not in inner]

    def trained(self, optimizer: Optimizer | None = None) -> dict[str, Tensor]:
        """Return the parameters of one optimizer or of all, by name."""
        groups = [group for each in self.optimizers for group in flat.groups_of(each)]
        everything = {id(tensor): tensor for group in groups for tensor in group}
        self.learning.update(
            key for key, each in everything.items() if key not in self.learning and not is_frozen(each)
        )
        if tuple(everything) != self._known:
            self._known = tuple(everything)
            self._assign_names(everything)
        chosen = flat.groups_of(optimizer) if optimizer else groups
        return self._placed(
            {self._names[id(tensor)]: tensor for group in chosen for tensor in group if is_ready(tensor)}
        )

    def _placed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give tensors the names that they have on one device."""
        places = self._places()
        if places is None:
            return tensors
        found = [(places[name], tensor) for name, tensor in tensors.items() if name in places]
        self._shards.update({id(tensor): (tensor, place.shard) for place, tensor in found if place.shard})
        self._copies.update(place.name for place, _ in found if not place.is_first)
        return {place.name: tensor for place, tensor in found}

    def listed(self) -> list[tuple[str, Tensor, Module | None]]:
        """List the trained models' tensors under each of their names, each with its model if it is in one."""
        trained = self.trained()
        inside = {id(tensor) for _, top in self._tops for tensor in flat.parameters(top)}
        loose = [(name, tensor, None) for name, tensor in trained.items() if id(tensor) not in inside]
        tops = self._tops or labelled_by_class(self._called())
        named = [
            (path + name, tensor, top)
            for label, top in tops
            for path, module in unwrapped(top, label)
            for name, tensor in {**flat.own_parameters(module), **module._buffers}.items()
            if tensor is not None and is_ready(tensor)
        ]
        return [*named, *loose]

    def idle(self) -> dict[str, Tensor]:
        """Return the parameters that an optimizer holds, and that have been frozen all along."""
        return {name: tensor for name, tensor in self.trained().items() if id(tensor) not in self.learning}

    def _share_weights(self) -> bool:
        held = [id(tensor) for top in self.outermost() for tensor in top.parameters()]
        return len(set(held)) < len(held)

    def _assign_names(self, trained: dict[int, Tensor]) -> None:
        if self._share_weights():
            gc.collect()  # a tracer leaves copies of a model behind, which would be found in some processes only
        tops = [top for top in self.outermost() if any(id(tensor) in trained for tensor in flat.parameters(top))]
        self._tops = labelled_by_class(tops) if len(tops) > 1 else [("", top) for top in tops]
        for label, top in self._tops:
            for path, module in unwrapped(top, label):
                for name, tensor in flat.own_parameters(module).items():
                    if id(tensor) in trained and path + name not in self._names.values():
                        self._names.setdefault(id(tensor), path + name)
                        self.layers.setdefault(id(module), next(iter(self._placed({path + name: tensor})), ""))
        for position, identity in enumerate(trained):
            self._names.setdefault(identity, f"parameter {position}")

    def _untrained(self, tops: list[tuple[str, Module]], *, statistics: bool) -> dict[str, Tensor]:
        found = {}
        for label, top in tops:
            for path, module in unwrapped(top, label):
                keeps_statistics = isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.training
                buffers = {} if keeps_statistics and not statistics else module._buffers
                for name, tensor in {**flat.own_parameters(module), **buffers}.items():
                    if tensor is not None and id(tensor) not in self._names and is_ready(tensor):
                        found[path + name] = tensor
        return self._placed(found)

    def state(self) -> dict[str, Tensor]:
        """Return all that the trained models hold."""
        trained = self.trained()
        return {**self._untrained(self._tops, statistics=True), **trained}

    def was_called(self, top: Module) -> bool:
        return any(id(module) in self.used for module in top.modules())

    def _called(self) -> list[Module]:
        return list(filter(self.was_called, self.outermost()))

    def _untrained_with(self, others: list[Module]) -> dict[str, Tensor]:
        """Return what no optimizer updates, in the trained models and in these, but for running statistics."""
        taken = self.trained()
        trained = {id(top) for _, top in self._tops}
        tops = self._tops + labelled_by_class([top for top in others if id(top) not in trained])
        found = self._untrained(tops, statistics=False)
        return {name: tensor for name, tensor in found.items() if name not in taken}

    def fixed(self) -> dict[str, Tensor]:
        """Return what no optimizer updates, in each model that has been called."""
        return self._untrained_with(self._called())

    def untrained_among(self, ids: Container[int]) -> dict[str, Tensor]:
        """Name those of some tensors that no optimizer updates."""
        holders = [top for top in self._called() if any(id(tensor) in ids for tensor in flat.parameters(top))]
        return {name: tensor for name, tensor in self._untrained_with(holders).items() if id(tensor) in ids}

    def elements_in_no_called_model(self) -> int:
        """Count the numbers that optimizers hold outside the models that have been called."""
        inside = {id(tensor) for top in self._called() for tensor in flat.parameters(top)}
        return sum(tensor.numel() for tensor in self.trained().values() if id(tensor) not in inside)

    def left_to_others(self) -> dict[str, Tensor]:
        """Return the trainable parameters that no optimizer here holds, as when the ranks share out the updates."""
        self.trained()
        untrained = self._untrained(self._tops, statistics=False).items()
        return {name: each for name, each in untrained if each.requires_grad and isinstance(each, torch.nn.Parameter)}

    def elements(self) -> int:
        """Count the trainable numbers that this process holds, each sharded tensor as a whole."""
        held = {id(tensor): tensor for top in self.outermost() for tensor in flat.parameters(top)}
        return sum(flat.elements(each) for each in held.values() if each.requires_grad and is_ready(each))

    def is_split(self) -> bool:
        return self._places() is not None or any(map(shards.is_split, self.state().values()))

    def snapshot(self, rank: int) -> Iterator[tuple[str, Tensor, Shard | None]]:
        """Yield what this rank has to give a replay: its shards, and the whole tensors that no lower rank holds."""
        for name, tensor in self.state().items():
            part, shard = shards.part_of(tensor)
            if shard or (name not in self._copies if self._places() is not None else rank == 0):
                changed = flat.changed_beside(tensor)
                yield name, whole(part if changed is None else changed).cpu(), shard

    def restore(
        self, weights: Iterable[tuple[str, Tensor, Shard | None]], *, perturb: bool, trained_only: bool = False
    ) -> None:
        """Overwrite the tensors. With `perturb`, move the weights by a rounding error of float32 or float64."""
        state = self.state()
        if trained_only:
            state = {name: tensor for name, tensor in self.trained().items() if id(tensor) in self.learning}
        for name, given, shard in weights:
            tensor = state.get(name)
            if tensor is not None and shards.fits(given, shard, tensor) and tensor.layout == torch.strided:
                with torch.no_grad():
                    shards.write(tensor, _perturbed(given, tensor) if perturb else given, shard, tensor)
        flat.publish(state.values())


def _is_weight(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad) or isinstance(tensor, torch.nn.Parameter)


def is_frozen(weight: Tensor) -> bool:
    """An optimizer may hold such a weight, as with `model.parameters()`, and leaves it alone."""
    return not weight.requires_grad and weight.grad is None


def is_narrow_weight(tensor: Tensor) -> bool:
    return _is_weight(tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def _perturbed(source: Tensor, tensor: Tensor) -> Tensor:
    """Move elements by about one unit in their last place: all of a weight, or in 16 bits a few.

    Sums in 16 bits are made in float32, so another order of addition tips only that share of their results.
    """
    narrow = is_narrow_weight(tensor)
    if not (narrow or (_is_weight(tensor) and source.dtype in (torch.float32, torch.float64))):
        return source
    if not (tensor.requires_grad or source.frac().any()):  # it may be a mask, or hold indices
        return source
    unit, moved = torch.finfo(source.dtype).eps, source.flatten().clone()
    chosen = moved[:: int(unit / torch.finfo(torch.float32).eps) + 1] if narrow else moved
    chosen += chosen * signs(len(chosen)).to(source.dtype) * unit
    return moved.view(source.shape)


def labelled_by_class(tops: list[Module]) -> list[tuple[str, Module]]:
    """Label several models by class, as in "Generator:" or "Linear#2:"."""
    seen: collections.Counter[str] = collections.Counter()
    labelled = []
    for top in tops:
        name = type(top).__name__.replace("FSDP", "")
        seen[name] += 1
        labelled.append((f"{name}#{seen[name]}:" if seen[name] > 1 else f"{name}:", top))
    return labelled
