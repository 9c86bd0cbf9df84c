"""Makes a replay compute with the ranks' data, where its loader has not seen to that.

At a model's call, the replay's inputs are looked up among the ranks' rows. If they are those rows, in any order and
however padded, that arrangement places the ranks' random draws too. If not, as with no DataLoader, the call is handed
the ranks' inputs, and so is each later operation in which data meets the model's output. The script's own tensors
and variables are never changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, List, Tuple

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import distributed_c10d

from kvproof.guest.protocol.events import OtherTargets

from . import source_lines
from .flow import mark_of
from .joining import Arrangement, arrangement_of, concatenated, same
from .observer import Observer
from .patching import by_name, wrap
from .tape import Reader
from .tensors import replaced, tensors_in, unwatched

_MOST_COUNTS = 8  # in one tensor
_MOST_INNER_INPUTS = 4  # of one call of a model

Column = Tuple[Tensor, List[Tensor]]  # one of a replay's own tensors, and what each rank had in its place


def is_data(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return plain and tensor.dim() > 0 and (not tensor.requires_grad or tensor.is_leaf)


def telling_input(call: object) -> Tensor | None:
    """Return the input whose rows stand for a call's samples: the first, unless that is only their labels."""
    data = [tensor for tensor in tensors_in(call) if is_data(tensor)]
    return next((each for each in data if each.dim() > 1 and len(each) == len(data[0])), next(iter(data), None))


def _is_constant(own: Tensor, pieces: list[Tensor]) -> bool:
    return all(same(own, piece) for piece in pieces)


def _stand_ins(columns: list[Column]) -> dict[int, Tensor]:
    found = {id(own): concatenated(pieces, like=own) for own, pieces in columns if not own.requires_grad}
    stand_ins = {key: joined for key, joined in found.items() if joined is not None}
    for own, _ in columns:
        if id(own) in stand_ins:
            mark_of(stand_ins[id(own)]).mask = mark_of(own).mask
    return stand_ins


class Substitution:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._tape = observer, observer.tape
        self._substituted_in: tuple[int, int] | None = None  # the last micro-batch, until inputs are the ranks' again
        self._dealt_in = -1  # the last window in which the ranks' micro-batches were matched with the replay's
        self._inner_inputs = 0
        self._rows = 0  # of the last input that was looked up
        self._normalising = False  # torch hands the wrapper of batch norm to the function modes, which call it again
        # Ranks that split the model compute with parts of their data, which are no stand-ins for one device's.
        self._split = observer.plan.split
        wrap(torch.nn.functional, "batch_norm", self._batch_norm)
        wrap(distributed_c10d, "all_reduce", self._all_reduce, distributed)

    def enter(self, place: str, call: Any) -> tuple[Any, bool]:
        """Record a model's inputs, or return them as the ranks had them. Say too whether any were replaced."""
        if not self._split.same_inputs:
            return call, False
        tape, key = self._tape, self._tape.key("inputs", place)
        with tape.paused(), unwatched():
            inputs = [tensor for tensor in tensors_in(call) if is_data(tensor)]
            self._inner_inputs, self._rows = _MOST_INNER_INPUTS if inputs else 0, len(inputs[0]) if inputs else 0
            if inputs and tape.recording:
                tape.put(key, [tensor.detach() for tensor in inputs])
            stand_ins = self._look_up(tape, key, inputs) if inputs and isinstance(tape, Reader) else {}
        if stand_ins:
            self._substituted_in = (tape.window, tape.micro)
        return (replaced(call, stand_ins), True) if stand_ins else (call, False)

    def enter_layer(self, first: object) -> None:
        """A model may concatenate its inputs itself, as with several crops, which puts the rows in another order."""
        tape = self._tape
        if not (self._inner_inputs and isinstance(first, Tensor)):
            return
        with tape.paused(), unwatched():
            if is_data(first) and len(first) != self._rows:
                self._inner_inputs, self._rows, key = self._inner_inputs - 1, len(first), tape.key("inner input")
                if tape.recording:
                    tape.put(key, first.detach())
                self._observer.arrangement = arrangement_of(first, tape.get(key)) or self._observer.arrangement

    def leave(self) -> None:
        self._inner_inputs = 0
        self._observer.arrangement = Arrangement()

    def _look_up(self, tape: Reader, key: Any, inputs: list[Tensor]) -> dict[int, Tensor]:
        """Find the arrangement of the ranks' rows in the inputs, or else return stand-ins for those."""
        dealings = tape.dealings() if self._dealt_in != tape.window else [tape.dealing]
        self._dealt_in = tape.window
        for tape.dealing in dealings:
            if self._arrange(self._columns(key, inputs)):
                if self._substituted_in != (tape.window, tape.micro):
                    self._substituted_in = None
                return {}
        tape.dealing = dealings[0]
        columns = self._columns(key, inputs)
        varying = [(own, pieces) for own, pieces in columns if not _is_constant(own, pieces)]
        if not varying or not _stand_ins(varying[:1]):
            return {}
        rows = len(varying[0][1][0])
        return _stand_ins([(own, pieces) for own, pieces in columns if len(own) == rows] + varying)

    def _columns(self, key: Any, inputs: list[Tensor]) -> list[Column]:
        recorded = [each for each in self._tape.get(key) if len(each) == len(inputs)]
        return [(own, pieces) for own, *pieces in zip(inputs, *recorded) if pieces]

    def _arrange(self, columns: list[Column]) -> bool:
        """The first input that tells the ranks apart decides. Others, such as offsets, need not join end to end."""
        varying = [(own, pieces) for own, pieces in columns if not _is_constant(own, pieces)]
        if not varying:
            return bool(columns)
        telling = [(own, pieces) for own, pieces in varying if not _is_constant(pieces[0], pieces)]
        found = arrangement_of(*(telling or varying)[0])
        self._observer.arrangement = found or Arrangement()
        return found is not None

    def meet(self, function: Callable[..., Any], data: list[Tensor], learned: list[Tensor], call: Any) -> Any:
        """Run an operation outside any model in which data meets something learned."""
        tape, site = self._tape, source_lines.site()
        key = tape.key("meeting", getattr(function, "__name__", ""), site)
        with tape.paused(), unwatched():
            if tape.recording:
                sizes = {len(tensor) for tensor in learned if not tensor.is_leaf}
                tape.put(key, [tensor if len(tensor) in sizes else None for tensor in data])
            columns = [(own, pieces) for own, *pieces in zip(data, *tape.get(key)) if pieces]
            columns = [(own, pieces) for own, pieces in columns if all(piece is not None for piece in pieces)]
            is_own = self._split.computes_apart and not self._substituted_in
            *earlier, last = self._attempts(columns, site) if columns and not is_own else [{}]
        for stand_ins in earlier:
            with contextlib.suppress(RuntimeError, ValueError, IndexError):  # the shapes do not fit
                args, kwargs = replaced(call, stand_ins)
                return function(*args, **kwargs)
            if not self._substituted_in:
                self._observer.log(OtherTargets(site))
        args, kwargs = replaced(call, last)
        return function(*args, **kwargs)

    def _attempts(self, columns: list[Column], site: str) -> list[dict[int, Tensor]]:
        """List the stand-ins to try in turn. What all ranks hold alike may be a constant, or fit all rows already."""
        alike = [(own, pieces) for own, pieces in columns if len(pieces) > 1 and _is_constant(pieces[0], pieces)]
        joined = _stand_ins(columns)
        varying = {key: each for key, each in joined.items() if all(key != id(own) for own, _ in alike)}
        as_on_a_rank = {id(own): pieces[0].to(own.device) for own, pieces in alike}
        if self._substituted_in:
            return [varying, {**varying, **as_on_a_rank}, joined]
        return [self._own_targets(columns, site), {**varying, **as_on_a_rank}, joined]

    def _own_targets(self, columns: list[Column], site: str) -> dict[int, Tensor]:
        """Targets that differ in a joined replay show how the split matters, unless chance has made them differ.

        With one rank's samples there is no split, so that replay gets the rank's targets.
        """
        tape = self._tape
        if not isinstance(tape, Reader) or not (len(tape.ranks) == 1 or tape.has_foreign_draws):
            return {}
        other = [each for each in columns if not (_is_constant(*each) or arrangement_of(*each))]
        if other:
            self._observer.log(OtherTargets(site))
        return _stand_ins([(own, pieces) for own, pieces in other if [own.shape] == [each.shape for each in pieces]])

    def _batch_norm(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Each rank normalises its own rows, so the replay does the same with each rank's."""
        call = by_name(original, args, kwargs)
        if self._normalising or not (self._observer.active and call.get("training")):
            return original(**call)
        key, rows = self._tape.key("batch norm", tuple(call["input"].shape[1:2])), call.pop("input")
        if self._tape.recording:
            self._tape.put(key, len(rows))
        sizes = self._tape.get(key)
        self._normalising = True
        try:
            if len(sizes) < 2 or sum(sizes) != len(rows):
                return original(rows, **call)
            order = self._observer.arrangement.rows(len(rows))
            parts = (rows if order is None else rows[order]).split(sizes)
            normalised = torch.cat([original(part, **call) for part in parts])
            return normalised if order is None else normalised[order.argsort()]
        finally:
            self._normalising = False

    def _all_reduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With no loader, what a replay counts is its own data. Give it the ranks' total, as of their tokens."""
        tape, call = self._tape, by_name(original, args, kwargs)
        work, tensor = original(*args, **kwargs), call["tensor"]
        sums = call.get("op", distributed.ReduceOp.SUM) == distributed.ReduceOp.SUM and work is None
        counts = not (self._observer.in_backward or self._observer.inside_step or self._observer.is_gradient(tensor))
        counts &= len(self._split.peers(0)) == 1
        if sums and counts and self._observer.active and tensor.numel() <= _MOST_COUNTS and not tensor.requires_grad:
            key = tape.key("count", source_lines.site())
            with tape.paused(), unwatched():
                if tape.recording and not tensor.double().frac().any():
                    tape.put(key, tensor)
                if isinstance(tape, Reader) and tape.dealing.share > 1 and tape.dealt == 1 and not tape.has_batches:
                    for total in tape.get(key)[:1]:
                        tensor.copy_(total * self._observer.plan.world)
        return work
