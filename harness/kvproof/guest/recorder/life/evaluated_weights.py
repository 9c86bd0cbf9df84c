"""Stores the weights with which the ranks evaluate, or has a later run evaluate with those."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Dict

import torch
from torch import Tensor
from torch.nn import Module

from kvproof.guest.protocol.shards import Shard

from .. import flat, holdings, shards
from ..changes import note_change
from ..observer import Observer
from ..tensors import digest, local, pickled, signs
from ..weights import is_a

Tensors = Dict[str, Tensor]


def _fingerprint(tensors: Tensors) -> int:
    """Tell cheaply whether the script has put other weights in, such as an EMA's or those of its best checkpoint."""
    weights = [each for each in tensors.values() if isinstance(each, torch.nn.Parameter)]
    return digest([local(each).flatten()[:64] for each in weights[:: len(weights) // 8 + 1] + weights[-1:]])


def _units(tops: list[Module]) -> list[Any]:
    return [each for top in tops for each in top.modules() if is_a(each, {"FSDPModule"})]


def _sharded_by_gathered(tops: list[Module]) -> dict[int, Tensor]:
    """A forward pass leaves gathered copies in the place of FSDP2's outermost weights, until it frees them."""
    states = [unit._get_fsdp_state() for unit in _units(tops)]
    groups = (
        group for each in states for group in getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group]
    )
    weights = (each for group in groups if group for each in group.fsdp_params)
    return {id(each._unsharded_param): each.sharded_param for each in weights if hasattr(each, "_unsharded_param")}


def _overwrite(tensor: Tensor, content: Tensor) -> None:
    if not torch.equal(local(tensor).cpu(), content):  # an expanded buffer cannot be written
        with torch.inference_mode(tensor.is_inference()):
            local(tensor).data.copy_(content)


def _spoilt(content: Tensor) -> Tensor:
    return content * signs(content.numel()).view(content.shape).to(content.dtype)


class EvaluatedWeights:
    """Each rank stores its own shards, since the others need not be evaluating."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._life = observer, observer.plan.life
        self._evaluation = ""
        self._groups: dict[int, tuple[str, int]] = {}  # by module: the name of its tensors' file, and their fingerprint
        self._versions: collections.Counter[str] = collections.Counter()
        self._replaced: dict[int, tuple[Tensor, Tensor, int]] = {}  # a tensor, what it held, a digest of what it got
        self.lacking: list[str] = []

    def begin(self, evaluation: str) -> None:
        self._evaluation = evaluation
        self._groups, self._versions, self.lacking = {}, collections.Counter(), []

    def before_call(self, module: Module) -> bool:
        """Return whether the call has other weights than those before it."""
        sharded = _sharded_by_gathered(self._observer.models.outermost())
        trained = {name: sharded.get(id(each), each) for name, each in self._observer.models.state().items()}
        held = set(map(id, trained.values()))
        below = {name: sharded.get(id(each), each) for name, each in holdings.below(module).items()}
        outside = {name: each for name, each in below.items() if id(each) not in held}
        kind = type(module).__name__.replace("FSDP", "")
        trained = {name: flat.computed_with(each) for name, each in trained.items()}
        return any([self._exchange(0, "trained", trained), self._exchange(id(module), kind, outside)])

    def _exchange(self, key: int, kind: str, tensors: Tensors) -> bool:
        if not tensors or (key in self._groups and self._groups[key][1] == _fingerprint(tensors)):
            return False
        self._versions[kind] += 1
        name = f"{self._evaluation}.{kind}.{self._versions[kind]}"
        if self._life.weights == "keep":
            self._store(name, tensors)
        elif self._life.weights:
            self._take(name, tensors)
        self._groups[key] = name, _fingerprint(tensors)
        return True

    def _store(self, name: str, tensors: Tensors) -> None:
        rank = self._observer.plan.rank
        with Path(self._life.folder, f"{name}.{rank}").open("wb") as file:
            for key, tensor in tensors.items():
                part, shard = shards.part_of(tensor)
                if rank == 0 or shard or self._observer.plan.split.places:
                    file.write(pickled((key, part.cpu(), shard)) or b"")

    def _stored(self, name: str) -> Tensors:
        """Return the tensors of which the ranks have stored every part."""
        found: Tensors = {}
        parts: dict[str, dict[Shard, Tensor]] = collections.defaultdict(dict)
        for path in sorted(Path(self._life.folder).glob(f"{name}.*"), key=lambda each: int(each.suffix[1:])):
            with path.open("rb") as file:
                while file.peek(1):
                    key, part, shard = pickle.load(file)
                    if shard:
                        parts[key].setdefault(shard, part)
                    else:
                        found.setdefault(key, part)
        for key, held in parts.items():
            shard, part = next(iter(held.items()))
            if sum(each.numel() for each in held.values()) >= shard.elements:
                found[key] = together = part.new_zeros(tuple(shard.shape))
                for shard, part in held.items():
                    shards.write(together, part, shard, together)
        return found

    @property
    def _is_spoilt(self) -> bool:
        return self._life.weights == "scramble" or (
            self._life.weights == "scramble others" and self._observer.plan.rank > 0
        )

    def _take(self, name: str, tensors: Tensors) -> None:
        note_change("evaluations were repeated with the ranks' weights, and with those spoilt, to find the metrics")
        stored = self._stored(name)
        for key, tensor in tensors.items():
            given = stored.pop(key, None)
            if given is None or given.numel() != shards.elements(tensor) or tensor.layout != torch.strided:
                self.lacking.append(key)
                continue
            spoils = self._is_spoilt and isinstance(tensor, torch.nn.Parameter)
            own = self._replaced[id(tensor)][1] if id(tensor) in self._replaced else local(tensor).to("cpu", copy=True)
            given = given if shards.found_for(tensor) else given.reshape(tensor.shape)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                shards.write(tensor, _spoilt(given) if spoils else given, None, tensor)
            self._replaced[id(tensor)] = tensor, own, digest(local(tensor))
        self._publish(tensors.values())

    def _publish(self, written: Iterable[Tensor]) -> None:
        flat.publish(written)
        for unit in _units(self._observer.models.outermost()):
            unit.reshard()

    def end(self) -> None:
        """Put the run's own weights back, unless the script has put in others."""
        for tensor, own, given in self._replaced.values():
            if digest(local(tensor)) == given or not isinstance(tensor, torch.nn.Parameter):
                _overwrite(tensor, own)
        if self._replaced:
            self._publish(tensor for tensor, _, _ in self._replaced.values())
        self._replaced = {}

    def unsettle(self) -> None:
        weights = self._observer.models.trained().values()
        for weight in weights:
            content = local(weight).cpu()
            _overwrite(weight, content + 0.25 * _spoilt(content))
        flat.publish(weights)
