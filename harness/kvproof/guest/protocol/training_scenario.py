"""A training scenario: a small model, its start weights, each replica's samples for each step, and the options.

The loss of sample s is half the squared distance from each parameter to that sample's target for it, so the gradient
is `weight - target`, and can be exact. Targets are whole numbers, fixed by the seed, the sample and the parameter.
With a `Network`, the parameters are the weights of its layers instead, and activations pass between them.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from kvproof.guest.protocol.operations import (
    ArraySpec,
    BaseScenario,
    Data,
    Delay,
    Die,
    Operation,
    Optimizer,
    Subscriptable,
)

if sys.version_info >= (3, 10):
    from typing import Literal

    from kvproof.guest.protocol.operations import Count, DType, Index

    Quantity = Literal["placement", "counts", "gradients", "weights", "state", "learning_rate", "norm", "loss"]

NORM_EPSILON = 0.25
IGNORED = -100


@dataclass(frozen=True)
class Parameter(Subscriptable):
    """`frozen` takes part in the loss but is not trained, and a `buffer` does neither.

    A `sparse` one is a table, of which each sample uses one row. `tied_to` makes this a second use of another weight.
    """

    name: str
    start: ArraySpec
    role: Literal["dense", "sparse", "frozen", "buffer"] = "dense"
    tied_to: str = ""
    lr_mult: float = 1.0
    wd_mult: float = 1.0
    targets: tuple[int, int] = (8, 23)  # lowest and highest


@dataclass(frozen=True)
class Layer(Subscriptable):
    """One link of a `Network`. `weights` names its parameters, in the order in which they are listed here.

    embedding  table [vocabulary, width]                  x = table[tokens]. `Network.padding` gets no gradient here
    gain       gain [width]                               x = x * gain
    norm       gain [width]                               x = x / sqrt(mean(x ** 2) + NORM_EPSILON) * gain
    layer_norm gain [width], bias [width]                 x = norm(x - mean(x)) + bias
    mlp        column [hidden, width], its bias [hidden],
               row [width, hidden], its bias [width]      x = x + relu(x @ column.T + bias) @ row.T + bias
    experts    experts [experts, width, width]            x = x + x @ experts[route].T
    counter    a buffer [1]                               in training, buffer += the number of samples in x
    head       table [vocabulary, width]                  outputs = x @ table.T
    """

    form: Literal["embedding", "gain", "norm", "layer_norm", "mlp", "experts", "counter", "head"]
    weights: Sequence[str]


@dataclass(frozen=True)
class Network(Subscriptable):
    """A model that can be split: an embedding, some layers and a head. A sample is a text of `length` positions.

    The loss is the mean, over the window's positions that count, of:

    linear         sum(outputs * targets)
    mse, huber     the mean over the vocabulary of that loss between outputs and targets, with a delta of 1
    cross_entropy  -log_softmax(outputs)[label]. With `ignores`, some labels are IGNORED, and those do not count
    log_softmax    sum(log_softmax(outputs) * targets)
    """

    layers: Sequence[Layer]
    length: Count = 4
    loss: Literal["linear", "mse", "huber", "cross_entropy", "log_softmax"] = "linear"
    ignores: bool = False
    routes: Count = 1  # each position goes to one of the first so many experts
    padding: Index | None = None  # a token, as torch's `padding_idx`


@dataclass(frozen=True)
class Batch(Data):
    """One replica's samples for one backward pass."""

    samples: Sequence[Index]
    scale: float = 1.0  # multiplies the targets
    unused: Sequence[str] = ()  # parameters left out of the loss
    poisoned: str = ""  # a parameter whose last gradient element is not finite
    poison: Literal["inf", "nan"] = "inf"


if sys.version_info >= (3, 10):
    Pass = Sequence[Batch]  # a batch for each replica
    Window = Sequence[Pass]  # the micro-batches that make one update


@dataclass(frozen=True)
class Train(Operation):
    """One update for each window. With `refused`, it must raise instead."""

    op = "train"
    windows: Sequence[Window]
    refused: str = ""  # why


@dataclass(frozen=True)
class StepAgain(Operation):
    """Ask for an update with no backward pass since the last one. Whether or not it raises, no weight may move."""

    op = "step_again"


@dataclass(frozen=True)
class SetLearningRate(Operation):
    op = "set_learning_rate"
    value: float


@dataclass(frozen=True)
class SetWeights(Operation):
    """Assign a parameter on every replica. Optimizer state stays."""

    op = "set_weights"
    name: str
    recipe: ArraySpec


@dataclass(frozen=True)
class Save(Operation):
    op = "save"
    name: str


@dataclass(frozen=True)
class Restart(Operation):
    """Build a new model and trainer.

    With a `checkpoint`, it starts from other weights and loads that. Else it starts as the first did, and is given
    the first one's optimizer object if `same_optimizer`. `shifted` puts the replicas on other device ids.
    """

    op = "restart"
    checkpoint: str = ""
    same_optimizer: bool = False
    shifted: bool = False


@dataclass(frozen=True)
class RunOut(Operation):
    """Train while any replica has a batch left; `batches` has each one's. A replica that ran out adds nothing."""

    op = "run_out"
    batches: Sequence[Sequence[Batch]]


@dataclass(frozen=True)
class Fit(Operation):
    """Train on samples 0 to `samples` - 1, which the target's own sampler deals out."""

    op = "fit"
    samples: Count
    batch_size: Count  # for each replica
    epochs: Count = 1
    accumulation: Count = 1
    shuffle: bool = False
    drop_last: bool = False
    judged: Literal["coverage", "order", "updates"] = "coverage"


@dataclass(frozen=True)
class Refit(Operation):
    """Do `fit`, saving after `after` updates. Then build a new trainer, which goes on from that checkpoint to the end.

    Only the samples are judged, so nothing may follow it.
    """

    op = "refit"
    fit: Fit
    after: Count


@dataclass(frozen=True)
class Evaluate(Operation):
    """Report the mean loss over samples 0 to `samples` - 1, which the target's own sampler deals out."""

    op = "evaluate"
    samples: Count
    batch_size: Count


if sys.version_info >= (3, 10):
    TrainingOperation = (
        Train
        | StepAgain
        | SetLearningRate
        | SetWeights
        | Save
        | Restart
        | RunOut
        | Fit
        | Refit
        | Evaluate
        | Delay
        | Die
    )


@dataclass(frozen=True)
class TrainingScenario(BaseScenario):
    kind = "training"
    parameters: Sequence[Parameter]
    optimizer: Optimizer
    operations: Sequence[TrainingOperation]
    seed: Index = 0
    observe: Sequence[Quantity] = ("weights",)  # after each update
    dtype: DType = "float32"
    update_on_kvstore: bool | None = None
    clip_norm: float | None = None
    skip_nonfinite: bool = False
    multi_precision: bool = False
    compression: float | None = None  # the 2-bit threshold
    tuning: str = ""  # one of the driver's options that must not change any result
    distinct_starts: bool = False  # replicas other than the first are handed other start weights
    wait: bool = True  # for queued work, between setting up and the first step
    capitals: bool = False  # name the kvstore type in capitals
    refused: str = ""  # why setting up and the first update must raise
    refusable: bool = False  # they may raise; if they do not, the results must be right
    network: Network | None = None
    evaluates: bool = False  # after each backward pass, an evaluation runs on the same batch and must leave no trace
