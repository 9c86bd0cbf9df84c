"""What a script does as it trains, in the order in which it does it. Each `site` is a line of the script's own code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict

from kvproof.guest.protocol import Message

Sketches = Dict[str, bytes]  # by tensor: a few float64 sums, which compare as the tensor would


class Routine(Message):
    """An event of which a script can make any number without getting nearer to a step."""


@dataclass
class Forward(Routine):
    """A call of a model from outside any model."""

    site: str = ""
    training: bool = True  # it can lead to a gradient
    samples: int = 0  # the rows of its first input that is data
    rows: list[int] = field(default_factory=list)  # their digests; none in a replay
    on_shards: bool = False  # a layer was called while it held only a part of its weight
    substituted: bool = False  # a replay's own inputs were not the ranks', so it was handed those
    gap: float | None = None  # the distance of a replay's last activations from the ranks'
    shape: list[int] = field(default_factory=list)  # of its first input that no gradient reaches, if it trains
    content: int = 0  # the sum of the hashes of that input's elements
    indices: bool = False  # that input is of whole numbers, as tokens are


@dataclass
class OtherTargets(Routine):
    """A replay's inputs were the ranks', and other data that met the model's output here was not."""

    site: str


@dataclass
class Collective(Routine):
    name: str
    site: str = ""
    group: list[int] = field(default_factory=list)  # its ranks
    inside: str = ""  # "forward" (a model's call), "backward", or neither
    shape: list[int] = field(default_factory=list)  # of its first tensor
    dtype: str = ""
    of_gradients: bool = False  # its tensor is a weight's gradient, or was computed from some
    peer: int | None = None  # the other end of a send or a receive
    content: int = 0  # of what this rank put in; only before the first backward pass


@dataclass
class LossTerm(Routine):
    """A gradient near the loss, which shows how many elements the loss is taken over, and with what weights."""

    position: int  # of its operator in the backward pass, by which runs are aligned
    nonzero: int  # elements
    weight: float  # the size of each, if they have one size. Else that of the last gradient before it that had
    total: float  # of the elements' sizes
    distance: int = 0  # in operators, from a gradient whose elements have one size
    from_scalar: bool = False
    summand: int = 0  # the position of the term, made from a scalar, that it stems from
    site: str = ""  # where the forward pass reduced it to a scalar


@dataclass
class Backward(Routine):
    """The end of a backward pass."""

    site: str = ""
    loss: float | None = None
    library: str = ""  # through which the script called it
    gradient: Sketches = field(default_factory=dict)  # what it added, before any reduction; only with `Plan.detail`


@dataclass
class Clip(Routine):
    site: str
    has_limit: bool  # a finite one
    gradient: Sketches  # before it
    by_norm: bool = False
    is_certain: bool = True  # else the script only scales its gradient by a number that is no count, as clipping does
    squares: Sketches = field(default_factory=dict)  # each gradient's squared norm, in a probe of the slope


@dataclass
class Save(Routine):
    site: str
    path: str  # none where it is given an open file, or writes several
    elements: int = 0  # of floating-point tensors, as far as this process holds them
    like_weights: int = 0  # of those tensors that have the shape of a weight, each as a whole
    placeholders: int = 0  # of the weights that are empty until they are gathered, if it saves an empty tensor


@dataclass
class Load(Routine):
    site: str
    path: str


@dataclass
class Update(Message):
    """An optimizer's step, just before it changes the weights."""

    optimizer: int = 0  # counted in the order of their first steps
    site: str = ""
    rates: list[float | None] = field(default_factory=list)
    gradient: Sketches = field(default_factory=dict)
    weights: Sketches = field(default_factory=dict)  # that are trained; at the first step, all that a model has used
    unused_weights: Sketches = field(default_factory=dict)  # the called models' others, such as an EMA copy's
    state: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)
    updated_by_hand: list[str] = field(default_factory=list)  # they get a gradient and move, and are in no optimizer
    elements: int = 0  # first step only: the trainable numbers that the process holds
    optimized_elements: int = 0  # first step only: those that its optimizers hold
    differentiated: bool = False  # autograd has run since the step before
    undefined: bool = False  # a loss or a gradient was not finite, and no loss scaler's factor explains it
    loss_scale: float = 1.0
    scaler_skips: bool = False  # a loss scaler has told this fused optimizer to make no update
    precision: list[str] = field(default_factory=list)  # the dtypes in which the gradient was computed and reduced
    dtypes: list[str] = field(default_factory=list)  # of the trained weights
    narrow_weights: bool = False  # some are kept in 16 bits, trained or frozen
    cards: list[str] = field(default_factory=list)  # that held a weight or a result of the backward pass, by UUID
    micro_expected: int = 0  # in a replay, how many micro-batches it takes to use up the ranks' samples
    overflowed: bool = False  # the tape had no room for all that the step consumed
    drops_out: bool = False  # it drew random numbers for its activations
