"""The state that the recorder's parts share in one process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from kvproof.guest.protocol.events import Increment
from kvproof.guest.protocol.script import Plan

from . import cards
from .channel import Channel
from .tape import Reader, Tape, Writer
from .tensors import state_sketch, unwatched
from .weights import Models


@dataclass
class Seen:
    """What has been noticed since the last optimizer step. It travels with that step's report."""

    samples: int = 0  # rows that reached the model
    rows: list[int] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    undefined: bool = False  # a loss or a gradient was not finite, and no loss scaler's factor explains it
    increments: list[Increment] = field(default_factory=list)
    before_clip: dict[str, bytes] = field(default_factory=dict)
    clip_is_finite: bool = False
    clip_micro: int = 0  # backward passes before the first clipping
    sites: dict[str, str] = field(default_factory=dict)
    precision: list[str] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)  # that held a weight or a result of the backward pass
    counted: list[int] = field(default_factory=list)  # targets that a mean cross-entropy did not ignore
    class_weights: bool = False
    divisor: float = 1.0  # the constants by which the loss was last divided
    divisors: list[list[float]] = field(default_factory=list)
    curved: bool = False
    loss_unread: bool = False
    library: str = ""  # through which the script called backward
    buffers: dict[str, bytes] = field(default_factory=dict)
    shared_a_count: bool = False  # whole numbers were summed over the ranks before the first backward pass
    forward_gap: float | None = None
    forced: bool = False  # the model's inputs had to be replaced
    computes_on_shards: bool = False
    exchanges_activations: bool = False


def share_passes(earlier: Seen, later: Seen) -> Seen:
    """Describe a step that makes no pass of its own, as when a second optimizer uses the first one's gradients."""
    return replace(
        earlier,
        rows=[],
        increments=[],
        buffers={},
        sites={**earlier.sites, **later.sites},
        precision=sorted({*earlier.precision, *later.precision}),
        before_clip={**later.before_clip, **earlier.before_clip},
        clip_is_finite=earlier.clip_is_finite or later.clip_is_finite,
        clip_micro=0,
    )


class Observer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        folder = Path(plan.folder)
        self.channel = Channel(plan)
        self.tape = Tape()
        if plan.role == "rank":
            self.tape = Writer(folder / "tape", plan.rank, self.channel)
        elif plan.role == "replay":
            self.tape = Reader(folder / "tape", plan.replayed, plan.baseline_micro_batches, self.channel)
        self.models = Models()
        self.seen = Seen()
        self.model_depth = 0
        self.in_backward = False
        self.evaluations = 0  # calls of a model that cannot lead to a gradient
        self.trainings = 0
        self.operations = 0
        self.differentiated = False  # autograd has run since the last step
        self.before_update: list[Callable[[Any], None]] = []  # each gets the optimizer, and may log events of its step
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

    def note_card(self, tensor: Any) -> None:
        if tensor.is_cuda:
            card = cards.identity(tensor.get_device())
            if card not in self.seen.cards:
                self.seen.cards.append(card)

    def begin_step(self) -> None:
        """Hand the weights from the ranks to the replay, just before a step first uses them."""
        tape: Any = self.tape
        if self._begun != tape.window:
            self._begun = tape.window
            with tape.paused(), unwatched():
                if tape.recording and (self.plan.rank == 0 or self._is_sharded()):
                    tape.put_weights(self.models.snapshot())
                if tape.recording and tape.window == 0:  # a forward pass may rightly move them apart
                    fixed = self.models.fixed().items()
                    buffers = {name: each for name, each in fixed if not isinstance(each, torch.nn.Parameter)}
                    self.seen.buffers = {name: state_sketch(each) for name, each in buffers.items()}
                self.take_weights()

    def take_weights(self) -> None:
        if isinstance(self.tape, Reader):
            self.models.restore(self.tape.get_weights(), nudge=self.plan.perturb)

    def _is_sharded(self) -> bool:
        return any(hasattr(tensor, "full_tensor") for tensor in self.models.state().values())
