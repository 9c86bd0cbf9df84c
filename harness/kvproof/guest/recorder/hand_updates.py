"""Notices weights that are trained with no optimizer's step, where no gradient can be compared."""

from __future__ import annotations

from torch import Tensor

from kvproof.guest.protocol.script import Occurrence

from . import flat, shards, source_lines
from .observer import Observer
from .tensors import local, state_sketch, unwatched


def _own_parts(tensors: dict[str, Tensor]) -> dict[str, bytes]:
    """Sketch what this rank holds, since the others need not be at the same point."""
    return {name: state_sketch(local(tensor)) for name, tensor in tensors.items()}


class HandUpdates:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._models, self._tape = observer, observer.models, observer.tape
        self._loose: dict[int, Tensor] = {}  # parameters that got a gradient while no optimizer held them
        self._first: dict[int, bytes] = {}  # their sketches, when a step first saw them
        self._most_passes = 0  # before any step so far
        self._overdue: dict[str, bytes] = {}  # the weights, when a step should have come

    def note_backward(self) -> None:
        if self._observer.plan.role != "rank":
            return
        with self._tape.paused(), unwatched():
            trained = self._models.trained()
            held = set(map(id, trained.values()))
            called = (tensor for module in self._models.used.values() for tensor in flat.parameters(module))
            self._loose.update({id(each): each for each in called if each.grad is not None and id(each) not in held})
            extra = self._tape.micro - self._most_passes
            if self._tape.window and extra > 0 and not extra & (extra - 1):  # at 1, 2, 4 and so on, to bound the cost
                earlier, self._overdue = self._overdue, _own_parts(trained)
                if earlier and earlier != self._overdue:
                    self._observer.channel.send(Occurrence("updated-by-hand", source_lines.site(), self._tape.window))

    def at_step(self) -> tuple[dict[str, bytes], list[str]]:
        """Return the sketches of the loose parameters, and the names of those that nothing but the script moves."""
        self._most_passes, self._overdue = max(self._most_passes, self._tape.micro), {}
        loose = self._models.untrained_among(self._loose) if self._loose else {}
        sketches = {name: shards.sketch(tensor, of_state=True) for name, tensor in loose.items()}
        moved = [name for name, now in sketches.items() if self._first.setdefault(id(loose[name]), now) != now]
        # An optimizer may hold copies in their place, such as float32 ones, and then it gets their gradients.
        if moved and sum(loose[name].numel() for name in moved) <= self._models.elements_in_no_called_model():
            moved = []
        return sketches, moved
