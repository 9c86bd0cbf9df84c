"""Reports the script's state at each step, follows where it goes, and hands it from the ranks to the replays."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from kvproof.guest.protocol.script import Occurrence
from kvproof.guest.protocol.state import InputShape, MeanReduced, StateOverwritten, StatePiece, StateSeen, StateUsed

from . import reachable, source_lines, state_pieces, traced_numbers
from .flow import ORIGINS, Flow, mark_of
from .joining import same
from .observer import Observer
from .patching import wrap
from .state_pieces import Finder, Piece
from .tensors import tensors_in, unwatched

_FOLLOWED_STEPS = 64
_MOST_HANDED_BYTES = 1 << 25  # at each step
_REGISTERED = ("weight", "buffer")


class KeptState:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape, self._finder = observer, observer.tape, Finder(observer.models)
        self._flow = Flow(lambda how, names: observer.channel.send(StateUsed(how, names, source_lines.site())))
        self._follows = observer.plan.role == "rank" or observer.plan.perturb
        self._following = False
        self._broken = False
        self._looks = self._step = 0
        self._turns: collections.Counter[str] = collections.Counter()  # of the all-reduces in this step, by line
        self._sizes: set[int] = set()  # of the pieces, in elements
        self._pieces: dict[str, Piece] = {}  # within `_look`, and until they are handed over
        self._last: dict[str, StatePiece] = {}
        self._moving: set[str] = set()  # those that have changed
        self._fed = self._fed_before = 0  # the masks of the losses: of this step, and of all earlier ones
        if observer.plan.role in ("rank", "replay"):
            observer.before_step.append(self._guarded(self._look))
            observer.after_weights.append(self._guarded(self._hand_over))
            observer.on_inputs.append(self._note_inputs)
            observer.after_operator.append(self._guarded(self._follow))
            wrap(torch.autograd, "backward", self._differentiate)
            wrap(torch.autograd, "grad", self._differentiate)
            wrap(distributed_c10d, "all_reduce", self._all_reduce, torch.distributed)
            hook = "DistributedDataParallel._distributed_broadcast_coalesced"
            wrap(torch.nn.parallel, hook, self._broadcast, needed_by=("replicas.state",))

    def _guarded(self, work: Callable[..., None]) -> Callable[..., None]:
        """A value that cannot be read costs this check, and no other."""

        def attempt(*args: Any) -> None:
            try:
                if not self._broken:
                    work(*args)
            except Exception as error:
                self._broken, self._following = True, False
                self._observer.channel.send(Occurrence("state-unseen", source_lines.site(), detail=repr(error)))

        return attempt

    def _follow(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self._following:
            self._flow.follow(operator, args, kwargs, result, in_model=self._observer.model_depth > 0)

    def _all_reduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensor = next(iter(tensors_in([*args[:1], kwargs.get("tensor")])), None)
        if self._following and self._tape.recording and self._tape.listening and type(tensor) is Tensor:
            with self._tape.paused(), unwatched():
                multiple = mark_of(tensor).multiple
                if multiple and tensor.numel() in self._sizes and not self._observer.in_backward:
                    mean = state_pieces.sketch("variable", tensor.detach().double() / multiple)
                    site = source_lines.site()
                    self._turns[site] += 1
                    self._observer.log(MeanReduced(self._step, site, self._turns[site], tensor.numel(), mean))
        return original(*args, **kwargs)

    def _note_inputs(self, call: Any) -> None:
        if self._following:
            inputs = tensors_in(call)
            for tensor in inputs:
                self._flow.note("input", self._flow.by_any_way(mark_of(tensor).mask))
            if inputs and self._looks == 1 and not inputs[0].is_nested:
                self._observer.log(InputShape(list(inputs[0].shape)))

    def _differentiate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._following and self._tape.listening:
            with unwatched():
                for loss in tensors_in([*args[:1], *map(kwargs.get, ("tensors", "outputs"))]):
                    self._fed |= mark_of(loss).mask
            flow = self._flow  # a number can be mistaken for another once
            flow.note("feeds-unreduced", self._fed & self._fed_before)
            flow.note("feeds", flow.by_any_way(self._fed) & flow.by_any_way(self._fed_before))
        return original(*args, **kwargs)

    def _broadcast(self, original: Callable[..., Any], wrapper: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """DDP gives every rank the buffers of rank 0, which hides that they had parted."""
        if not (self._following and self._tape.listening):
            return original(wrapper, tensors, *args, **kwargs)
        with self._tape.paused(), unwatched():
            buffers = self._finder.buffers_among(tensors) if self._observer.plan.rank else {}
            before = {name: state_pieces.sketch("buffer", tensor) for name, tensor in buffers.items()}
        self._following = False
        try:
            return original(wrapper, tensors, *args, **kwargs)
        finally:
            self._following = True
            with self._tape.paused(), unwatched():
                lost = {
                    name: each for name, each in before.items() if each != state_pieces.sketch("buffer", buffers[name])
                }
            if lost:
                self._observer.channel.send(StateOverwritten(self._tape.window, lost))

    def _look(self) -> None:
        self._pieces = pieces = self._finder.find(anew=not self._looks & (self._looks - 1))
        self._looks += 1
        self._following = self._follows and self._tape.window < _FOLLOWED_STEPS
        self._fed, self._fed_before = 0, self._fed_before | self._fed
        self._flow.forget_old_numbers()
        self._turns.clear()
        for weight in self._observer.models.trained().values():
            mark_of(weight).trained = id(weight) in self._observer.models.learning
        seen = StateSeen(self._tape.window, {}, [name for name in self._last if name not in pieces])
        for name in seen.gone:
            del self._last[name]
        for name, piece in pieces.items():
            sketch, last = state_pieces.sketch(piece.kind, piece.value), self._last.get(name)
            if last is None or last.sketch != sketch:
                seen.changed[name] = self._last[name] = state_pieces.describe(piece, sketch)
                self._moving.update([name] if last else [])
            if self._following:
                self._trace(name, piece, seen.changed.get(name))
        self._step, self._sizes = seen.step, {math.prod(each.shape) for each in self._last.values()}
        self._observer.channel.send(seen)

    def _trace(self, name: str, piece: Piece, changed: StatePiece | None) -> None:
        """Say what went into a piece, and follow it from here."""
        flow, mask = self._flow, 0
        if isinstance(piece.value, Tensor):
            mark, bit = mark_of(piece.value), flow.bit(name)
            mask, mark.mask, mark.own = mark.mask, mark.mask | bit, bit
            if changed:
                changed.origins, changed.site = [origin for origin in ORIGINS if mask & ORIGINS[origin]], mark.site
                changed.origins += ["stored"] * mark.stored
        elif piece.found and name in self._moving and self._observer.plan.perturb:
            mask = traced_numbers.mask_of(piece.value)
            reachable.assign(piece.found, traced_numbers.traced(piece.value, mask | flow.bit(name), flow))
        if changed and mask and name in self._moving:
            flow.note("carried", flow.by_any_way(mask) & flow.bit(name))
            flow.note("carried-unreduced", mask & flow.bit(name))

    def _to_hand_over(self) -> dict[str, Tensor]:
        chosen, room = {}, _MOST_HANDED_BYTES
        for name, (kind, value, _) in self._pieces.items():
            is_state = kind in _REGISTERED or (
                self._flow.is_noted("carried", name) and self._flow.is_noted("feeds", name)
            )
            if is_state and name in self._moving and isinstance(value, Tensor):
                size = value.numel() * value.element_size()
                if size <= room:
                    chosen[name], room = value.detach(), room - size
        return chosen

    def _hand_over(self) -> None:
        """A replay takes its first rank's. What is not registered it takes only if its ranks agree on it."""
        tape, key = self._tape, self._tape.key("state")
        if tape.recording:
            tape.put(key, self._to_hand_over())
        given = tape.get(key)
        for name, value in given[0].items() if given else ():
            kind, own, _ = self._pieces.get(name, Piece("", None))
            agreed = kind in _REGISTERED or all(name in each and same(each[name], value) for each in given)
            fits = isinstance(own, Tensor) and own.shape == value.shape and all(own.stride())
            if agreed and fits and not own.is_inference():
                own.data.copy_(value)
        self._pieces = {}
