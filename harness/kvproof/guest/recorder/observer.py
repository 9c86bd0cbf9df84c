"""The state that the recorder's parts share in one process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from kvproof.guest.protocol.events import Routine, Sketches
from kvproof.guest.protocol.script import Plan

from . import cards, memory, shards
from .channel import Channel
from .joining import Arrangement
from .loss_terms import LossTerms
from .tape import Reader, Tape, Writer
from .tensors import address, dtype_name, unwatched
from .weights import Models

_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_EVENTS = 1 << 16  # of one window, so that a script that never steps fills no memory


@dataclass
class Window:
    """What has been noticed since the last optimizer step. `Update` says what most of it means."""

    differentiated: bool = False
    undefined: bool = False
    loss_scale: float = 1.0
    precision: list[str] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)
    buffers: Sketches = field(default_factory=dict)
    frozen: dict[int, bytes] = field(default_factory=dict)  # by id, the sketches of weights before the first step
    gradients: set[int] = field(default_factory=set)  # the addresses of gradients, and of what was made from them
    events: int = 0
    drops_out: bool = False
    drawn: set[int] = field(default_factory=set)  # the sizes of the random tensors that were made outside a model
    computed_over: set[tuple[int, ...]] = field(default_factory=set)  # the groups that split a layer's DTensor


class Observer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        folder = Path(plan.folder)
        self.channel = Channel(plan)
        self.tape = Tape()
        if plan.role == "rank":
            self.tape = Writer(folder / "tape", plan.rank, self.channel, plan.split)
        elif plan.role == "replay":
            self.tape = Reader(folder / "tape", plan.replayed, plan.baseline_micro_batches, self.channel, plan.split)
        is_placed = plan.role in ("rank", "life") and bool(plan.split.places)
        self.models = Models(lambda: plan.split.places[self.plan.rank] if is_placed else None)
        shards.report_to(self.channel.send)
        self.window = Window()
        self.loss_terms = LossTerms()
        self.arrangement = Arrangement()  # of the ranks' rows, in the model that a replay is calling
        self.model_depth = 0
        self.layer = ""  # the name of the first weight of the last layer that was called
        self.in_backward = False
        self.evaluations = 0  # calls of a model that cannot lead to a gradient
        self.trainings = 0
        self.operations = 0
        self.before_update: list[
            Callable[[torch.optim.Optimizer], None]
        ] = []  # each gets the optimizer, and may log events of its step
        # Set while an optimizer makes its update. It gets each operator's kind, arguments and result.
        self.inside_step: Callable[[str, object, object], None] | None = None
        self.on_gradient_write: Callable[[], None] | None = None  # outside a backward pass
        self.before_step: list[Callable[[], None]] = []  # as a step first calls a model, before any hand-over
        self.after_weights: list[Callable[[], None]] = []  # then, after it
        self.on_inputs: list[Callable[[object], None]] = []  # each gets the arguments of a model that is being trained
        self.after_operator: list[Callable[..., None]] = []  # outside autograd: the operator, its arguments, its result
        self._begun = -1

    def become_rank(self, rank: int) -> None:
        """Start to record, in a process that the script or its launcher started. Until now its rank was not known.

        It may have been forked after the recorder was set up, so no part may keep `plan.rank` from before.
        """
        self.plan = replace(self.plan, rank=rank)
        self.tape.start_listening(rank)

    @property
    def active(self) -> bool:
        """Whether what the script does now may bear on a gradient."""
        return self.tape.listening and bool(self.models.optimizers)

    def log(self, event: Routine) -> None:
        self.window.events += 1
        if self.window.events <= _MOST_EVENTS:
            self.channel.send(event)

    def note_gradient(self, tensor: Tensor) -> None:
        if address(tensor):
            self.window.gradients.add(address(tensor))

    def is_gradient(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and address(tensor) in self.window.gradients

    def note_precision(self, tensor: Tensor) -> None:
        if tensor.dtype in _PRECISIONS and dtype_name(tensor) not in self.window.precision:
            self.window.precision.append(dtype_name(tensor))

    def note_card(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            card = cards.identity(tensor.get_device())
            if card not in self.window.cards:
                self.window.cards.append(card)

    def begin_step(self, call: object) -> None:
        """Hand the weights from the ranks to the replay, just before a step first uses them."""
        tape = self.tape
        if self._begun != tape.window:
            self._begun = tape.window
            with tape.paused(), unwatched():
                for look in self.before_step:
                    look()
                if tape.window == 0 and memory.is_large(self.models.state().values()):
                    memory.return_freed_blocks()
                if isinstance(tape, Writer) and tape.recording:
                    tape.is_split = self.models.is_split()
                    if self.plan.rank == 0 or tape.is_split:
                        tape.put_weights(self.models.snapshot(self.plan.rank))
                if tape.recording and tape.window == 0:  # a forward pass may rightly move them apart
                    fixed = self.models.fixed().items()
                    buffers = {name: each for name, each in fixed if not isinstance(each, torch.nn.Parameter)}
                    self.window.buffers = {name: shards.sketch(each, of_state=True) for name, each in buffers.items()}
                    frozen = [each for name, each in (*fixed, *self.models.idle().items()) if name not in buffers]
                    self.window.frozen = {id(each): shards.sketch(each, of_state=True) for each in frozen}
                self.take_weights()
                for hand_over in self.after_weights:
                    hand_over()
        with tape.paused(), unwatched():
            for note in self.on_inputs:
                note(call)

    @property
    def follows_changes(self) -> bool:
        """Whether what the script does to a split model's weights between two steps is to be compared."""
        if isinstance(self.tape, Reader):
            return self.plan.changes_weights and self.tape.joins_shards
        return isinstance(self.tape, Writer) and (self.plan.split.computes_apart or self.tape.is_split)

    def take_weights(self, *, trained_only: bool = False) -> None:
        """Just after a step, the script has yet to bring the rest of its state up to date."""
        if isinstance(self.tape, Reader):
            self.models.restore(self.tape.get_weights(), perturb=self.plan.perturb, trained_only=trained_only)
