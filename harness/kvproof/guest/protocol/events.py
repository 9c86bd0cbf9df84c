"""What a script does as it trains."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict

from kvproof.guest.protocol import Message

Sketches = Dict[str, bytes]


@dataclass
class Increment(Message):
    """The gradients around one backward pass."""

    before: Sketches
    after: Sketches


@dataclass
class Update(Message):
    """One optimizer step, just before its update."""

    optimizer: int = 0
    rates: list[float | None] = field(default_factory=list)
    elements: int = 0  # first step only: the trainable numbers that the process holds
    micro: int = 1  # backward passes
    micro_due: int = 0  # in a replay, how many it takes to use up the ranks' samples
    overflowed: bool = False  # the tape had no room for all that the step consumed
    samples: int = 0
    rows: list[int] = field(default_factory=list)  # digests of the rows that reached the model
    losses: list[float | None] = field(default_factory=list)
    undefined: bool = False  # a loss or a gradient was not finite, and no loss scaler's factor explains it
    scaler_skips: bool = False  # a loss scaler has told this fused optimizer to make no update
    counted: list[int] = field(default_factory=list)  # the targets of each mean cross-entropy
    class_weights: bool = False
    divisor: float = 1.0  # the constants by which the loss was last divided
    divisors: list[list[float]] = field(
        default_factory=list
    )  # by backward pass: each constant by which a term of the loss is divided
    curved: bool = False  # a sum over the batch enters the loss through a root, a logarithm, a quotient or the like
    loss_unread: bool = False  # `divisors` and `curved` are not known
    shared_a_count: bool = False  # the ranks summed a count before the backward pass, or a replay was given that sum
    library: str = ""  # through which the script called backward
    gradient: Sketches = field(default_factory=dict)
    before_clip: Sketches = field(default_factory=dict)
    clip_is_finite: bool = False
    clip_micro: int = 0
    increments: list[Increment] = field(default_factory=list)
    weights: Sketches = field(default_factory=dict)
    updated_by_hand: list[str] = field(
        default_factory=list
    )  # weights that get a gradient and have moved, though no optimizer holds them
    state: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)
    sites: dict[str, str] = field(
        default_factory=dict
    )  # the script's line for "backward", "clip", "loss", "step" and so on
    precision: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    narrow_weights: bool = False  # some are kept in 16 bits, trained or frozen
    cards: list[str] = field(
        default_factory=list
    )  # each that held a weight or a result of the backward pass, by its UUID
    forward_gap: float | None = None  # in a replay, the distance of its activations from the ranks'
    forced: bool = False  # in a replay, the model's inputs had to be replaced
    computes_on_shards: bool = False  # a layer was called while it held only a part of its weight
    exchanges_activations: bool = False  # with other ranks, in the forward pass
