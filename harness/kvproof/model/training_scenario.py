"""A training scenario: a small model, its start weights, each replica's samples for each step, and the options.

The loss of sample s is half the squared distance from each parameter to that sample's target for it, so the gradient
is `weight - target`, and can be exact. Targets are whole numbers, fixed by the seed, the sample and the parameter.
"""

from typing import Literal

from kvproof.model.operations import Count, Data, Delay, Die, DType, Index, Operation, Optimizer, Recipe

Quantity = Literal["placement", "counts", "gradients", "weights", "state", "learning_rate", "norm", "loss"]


class Parameter(Data, frozen=True):
    """`frozen` takes part in the loss but is not trained, and a `buffer` does neither.

    A `sparse` one is a table, of which each sample uses one row. `tied_to` makes this a second use of another weight.
    """

    name: str
    start: Recipe
    role: Literal["dense", "sparse", "frozen", "buffer"] = "dense"
    tied_to: str = ""
    lr_mult: float = 1.0
    wd_mult: float = 1.0
    targets: tuple[int, int] = (8, 23)  # lowest and highest


class Batch(Data, frozen=True):
    """One replica's samples for one backward pass."""

    samples: tuple[Index, ...]
    scale: float = 1.0  # multiplies the targets
    unused: tuple[str, ...] = ()  # parameters left out of the loss
    poisoned: str = ""  # a parameter whose last gradient element is not finite
    poison: Literal["inf", "nan"] = "inf"


Pass = tuple[Batch, ...]  # a batch for each replica
Window = tuple[Pass, ...]  # the passes that make one update


class Train(Operation, frozen=True, tag="train"):
    """One update for each window. With `refused`, it must raise instead."""

    windows: tuple[Window, ...]
    refused: str = ""  # why


class StepAgain(Operation, frozen=True, tag="step_again"):
    """Ask for an update with no backward pass since the last one. Whether or not it raises, no weight may move."""


class SetLearningRate(Operation, frozen=True, tag="set_learning_rate"):
    value: float


class SetWeights(Operation, frozen=True, tag="set_weights"):
    """Assign a parameter on every replica. Optimizer state stays."""

    name: str
    recipe: Recipe


class Save(Operation, frozen=True, tag="save"):
    name: str


class Restart(Operation, frozen=True, tag="restart"):
    """Build a new model and trainer.

    With a `checkpoint`, it starts from other weights and loads that. Else it starts as the first did, and is given
    the first one's optimizer object if `same_optimizer`. `shifted` puts the replicas on other device ids.
    """

    checkpoint: str = ""
    same_optimizer: bool = False
    shifted: bool = False


class RunOut(Operation, frozen=True, tag="run_out"):
    """Train while any replica has a batch left; `batches` has each one's. A replica that ran out adds nothing."""

    batches: tuple[tuple[Batch, ...], ...]


class Fit(Operation, frozen=True, tag="fit"):
    """Train on samples 0 to `samples` - 1, which the target's own sampler deals out."""

    samples: Count
    batch_size: Count  # for each replica
    epochs: Count = 1
    accumulation: Count = 1
    shuffle: bool = False
    drop_last: bool = False
    judged: Literal["coverage", "order", "updates"] = "coverage"


class Refit(Operation, frozen=True, tag="refit"):
    """Do `fit`, saving after `after` updates. Then build a new trainer, which goes on from that checkpoint to the end.

    Only the samples are judged, so nothing may follow it.
    """

    fit: Fit
    after: Count


class Evaluate(Operation, frozen=True, tag="evaluate"):
    """Report the mean loss over samples 0 to `samples` - 1, which the target's own sampler deals out."""

    samples: Count
    batch_size: Count


TrainingOperation = (
    Train | StepAgain | SetLearningRate | SetWeights | Save | Restart | RunOut | Fit | Refit | Evaluate | Delay | Die
)


class TrainingScenario(Data, frozen=True, tag_field="kind", tag="training"):
    parameters: tuple[Parameter, ...]
    optimizer: Optimizer
    operations: tuple[TrainingOperation, ...]
    seed: Index = 0
    observe: tuple[Quantity, ...] = ("weights",)  # after each update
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
